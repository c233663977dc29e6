//! A value from a sandbox, and all that the host then does with one.

#![no_main]

use pinfold::Value;

const LIMIT: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(value) = Value::decode(&data.to_vec().into(), LIMIT) {
        let (shown, json) = (value.repr(), value.to_json());
        assert!(!json.is_empty());
        value.to_serde::<Value>().ok();
        if let Ok(again) =
            value.encode(usize::MAX).and_then(|body| Value::decode(&body, usize::MAX))
        {
            assert_eq!(again.repr(), shown);
        }
    }
});
