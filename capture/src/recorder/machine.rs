//! What procfs and sysfs say about the machine.

use std::fs;
use std::path::Path;

use super::Error;
use super::error::unsupported;

/// More than any kernel supports, so that a mistyped range cannot fill memory.
const MAX_CPUS: u32 = 1 << 16;

pub(super) fn read_text(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).trim().to_owned())
}

/// The names in a folder, sorted. A missing folder has none.
pub(super) fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub(super) fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// A number in `/proc/sys/kernel`.
pub(super) fn sysctl(name: &str) -> Option<i64> {
    read_text(Path::new("/proc/sys/kernel").join(name))?.parse().ok()
}

/// Reads a list such as `0,2-5`.
pub fn parse_cpu_list(text: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        cpus.extend((first <= last && last < MAX_CPUS).then_some(first..=last)?);
    }
    Some(cpus)
}

fn cpus(state: &str) -> Result<Vec<u32>, Error> {
    let path = format!("/sys/devices/system/cpu/{state}");
    read_text(&path)
        .and_then(|list| parse_cpu_list(&list))
        .ok_or_else(|| unsupported!("cannot read {path}; run `sudo mount -t sysfs sysfs /sys`"))
}

/// The CPUs that can run code now.
pub fn online_cpus() -> Result<Vec<u32>, Error> {
    cpus("online")
}

/// The CPUs that are there, but switched off.
pub fn offline_cpus() -> Result<Vec<u32>, Error> {
    let online = online_cpus()?;
    Ok(cpus("present")?.into_iter().filter(|cpu| !online.contains(cpu)).collect())
}

/// The processor as perf names it on x86, where decoders choose their errata by it.
pub(super) fn cpu_id() -> Option<String> {
    use std::io::BufRead;
    let lines = std::io::BufReader::new(fs::File::open("/proc/cpuinfo").ok()?).lines();
    let first_cpu: Vec<String> =
        lines.map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let value = |key: &str| {
        let mut pairs = first_cpu.iter().filter_map(|line| line.split_once(':'));
        pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    };
    let parts = ["vendor_id", "cpu family", "model", "stepping"].map(value);
    Some(parts.into_iter().collect::<Option<Vec<&str>>>()?.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_have_numbers_and_ranges() {
        assert_eq!(parse_cpu_list("0,2-4,9"), Some(vec![0, 2, 3, 4, 9]));
        for bad in ["", "1,", "3-1", "a", "-1", "0-4000000000"] {
            assert_eq!(parse_cpu_list(bad), None, "{bad}");
        }
    }
}
