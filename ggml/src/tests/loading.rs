//! Versions, settings, and the stamps of weights.

use crate::host::api_of;
use crate::settings::Settings;
#[cfg(target_os = "linux")]
use crate::weights::Stamp;
use crate::weights::Stamper;

#[test]
fn unknown_versions_are_declined() {
    assert_eq!(api_of("0.12.0", false), Ok(2));
    assert_eq!(api_of("1.0.0-dev", true), Ok(3));
    for (version, allocates_many) in [("0.9.4", false), ("1.0.0", false), ("2.0.0", true), ("", true)] {
        assert!(api_of(version, allocates_many).unwrap_err().contains("unknown back-end API"));
    }
}

#[test]
fn a_program_without_ggml_gets_no_registry() {
    assert!(crate::ggml_backend_init().is_null());
}

#[test]
fn settings_have_defaults_and_refuse_bad_values() {
    let read = |name: &str, value: &str| Settings::read(|asked| (asked == name).then(|| value.to_owned()));
    let Settings { device, min_batch, report } = read("", "").unwrap();
    assert_eq!((device.to_string().as_str(), min_batch, report), ("cpu", 32, false));
    assert_eq!(read("TENSMITH_DEVICE", "soft").unwrap().device.to_string(), "soft");
    assert_eq!(read("TENSMITH_MIN_BATCH", "0").unwrap().min_batch, 0);
    for name in ["TENSMITH_DEVICE", "TENSMITH_MIN_BATCH", "TENSMITH_REPORT"] {
        assert!(read(name, "-1").unwrap_err().starts_with(name));
    }
}

#[test]
fn any_changed_byte_changes_the_stamp() {
    let stamp = |bytes: &[u8]| Stamper::default().stamp(bytes);
    let mut bytes = [0u8; 200];
    for position in 0..bytes.len() {
        let before = stamp(&bytes);
        bytes[position] ^= 0x80;
        assert_ne!(stamp(&bytes), before);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_mapped_weight_is_known_by_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a model");
    let map = |fill: u8| {
        std::fs::write(folder.path().join("new"), vec![fill; 1 << 18]).unwrap();
        std::fs::rename(folder.path().join("new"), &path).unwrap();
        // SAFETY: nothing writes to a file once it has this name.
        unsafe { memmap2::Mmap::map(&std::fs::File::open(&path).unwrap()) }.unwrap()
    };
    let stamp = |bytes: &[u8]| Stamper::default().stamp(bytes);
    let old = map(1);
    let before = stamp(&old);
    assert!(matches!(before, Stamp::File { .. }) && before == stamp(&old));
    assert_ne!(stamp(&old[..1 << 17]), stamp(&old[1 << 17..]));
    assert_ne!(stamp(&map(2)), before);
    assert!(matches!(stamp(&old), Stamp::Hash(_)), "the name has passed to another file");
}
