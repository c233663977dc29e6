//! A save file. Its checksum is made right, since that keeps out accidents and not attackers.

#![no_main]

use pinfold::Saved;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    Saved::from_bytes(data.to_vec()).ok();
    let manifest_size = data.iter().position(|&byte| byte == 0).unwrap_or(data.len()) as u64;
    let mut file = [b"PINFOLD\0\x01\0\0\0", &manifest_size.to_le_bytes()[..], data].concat();
    file.extend(*blake3::hash(&file).as_bytes());
    if let Ok(saved) = Saved::from_bytes(file) {
        assert!(Saved::from_bytes(saved.to_bytes()).unwrap() == saved);
    }
});
