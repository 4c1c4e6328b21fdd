#![no_main]

use mmq_tune::workload::gguf::Header;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = Header::parse(std::io::Cursor::new(bytes));
});
