//! The framing of a kernel's stream, and the daemon's websocket messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| pinfold::fuzzing::frames(data));
