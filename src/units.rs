//! Sizes, times and counts as reports write them. The command line shares these; they are not stable.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A size in bytes. It prints as `1.5 MiB`, and parses from that, `1.5M`, `2GB` or a plain number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.max(1).ilog2() as usize / 10).min(PREFIXES.len() - 1) {
            0 => f.pad(&format!("{} B", self.0)),
            power => {
                f.pad(&format!("{:.1} {}iB", self.0 as f64 / (1u64 << (10 * power)) as f64, PREFIXES[power]))
            }
        }
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Bytes, String> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = unit.to_uppercase();
        let scale = PREFIXES.iter().zip(0..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
            "" | "IB" => Some(1024f64.powi(power)),
            "B" => Some(1000f64.powi(power)),
            _ => None,
        });
        match (number.trim().parse::<f64>(), scale) {
            (Ok(number), Some(scale)) if number >= 0.0 => Ok(Bytes((number * scale) as u64)),
            _ => Err("write a size such as 4096, 512M, 1.5GiB or 2GB".into()),
        }
    }
}

/// A time, printed to three figures in the unit that suits it.
#[derive(Clone, Copy, Debug)]
pub struct Elapsed(pub Duration);

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
        let seconds = self.0.as_secs_f64();
        let (size, unit) = units.into_iter().find(|&(size, _)| seconds >= size).unwrap_or((1e-9, "ns"));
        let value = seconds / size;
        let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

/// `1 kernel`, `2 kernels`.
pub fn counted(count: usize, noun: &str) -> String {
    let ending = if noun.ends_with("ch") || noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { ending })
}

#[test]
fn sizes_read_and_print() {
    for (text, bytes, printed) in [
        ("0", 0, "0 B"),
        ("1023B", 1023, "1023 B"),
        ("512k", 512 << 10, "512.0 KiB"),
        ("1.5 GiB", 3 << 29, "1.5 GiB"),
        ("2GB", 2_000_000_000, "1.9 GiB"),
    ] {
        assert_eq!((text.parse(), Bytes(bytes).to_string().as_str()), (Ok(Bytes(bytes)), printed));
    }
    assert!(["", "G", "-1", "1X", "1,5G", "nan"].iter().all(|text| text.parse::<Bytes>().is_err()));
}
