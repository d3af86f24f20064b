//! This process's memory, on the host and on its devices, and whether it has stayed flat.

use std::process::Command;
use std::time::{Duration, Instant};

use gpulane::{Device, Error, Pool, Result};

use super::heap;

/// Each measure, and the KiB by which it may rise. Caches grow when the threads happen to meet in a
/// new way, wgpu's cache of bind groups by up to some 2 MiB of heap, and allocators and drivers take
/// memory in large steps.
const MEASURES: [(&str, usize); 5] = [
    ("heap", 4 << 10),
    ("resident", 16 << 10),
    ("pinned pool", 1024),
    ("device pool", 64),
    ("device driver", 8 << 10),
];

/// The KiB of each of the [`MEASURES`], where the system tells.
pub struct Sample([Option<usize>; MEASURES.len()]);

impl Sample {
    /// The device pools' caches follow the sizes of the moment and would hide a leak, so they are freed.
    /// A leak can also hide in the room that a block has left, so live buffers count a second time.
    pub fn take(devices: &[Device]) -> Self {
        devices.iter().for_each(|device| _ = device.pool().trim());
        let reserved = |pool: fn(&Device) -> Pool| {
            Some(
                devices
                    .iter()
                    .map(|it| pool(it).stats())
                    .map(|stats| stats.reserved + stats.in_use)
                    .sum::<usize>()
                    >> 10,
            )
        };
        Self([
            Some(heap::live() >> 10),
            resident(),
            reserved(Device::pinned_pool),
            reserved(Device::pool),
            by_the_driver(devices),
        ])
    }

    pub fn print_heading() {
        let names = MEASURES.map(|(name, _)| format!("{name:>15}"));
        println!("seconds{}  (KiB)", names.concat());
    }

    pub fn print(&self, time: Duration) {
        let text = |kib: Option<usize>| kib.map_or("unknown".to_owned(), |kib| kib.to_string());
        let figures = self.0.map(|kib| format!("{:>15}", text(kib)));
        println!("{:>7.1}{}", time.as_secs_f64(), figures.concat());
    }
}

fn resident() -> Option<usize> {
    // glibc keeps what each thread has freed, such as a software device's buffers.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only gives free pages back to the system.
    unsafe {
        libc::malloc_trim(0);
    }
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))?;
    line.split_whitespace().next()?.parse().ok()
}

/// All that the driver has given this process, graphs and kernels included. Others may share the card.
fn by_the_driver(devices: &[Device]) -> Option<usize> {
    #[cfg(feature = "wgpu")]
    if devices[0].backend() == "wgpu" {
        let allocated = |device| {
            let report = gpulane::wgpu::v31::raw(device)
                .ok()?
                .0
                .generate_allocator_report()?;
            Some(report.total_allocated_bytes as usize >> 10)
        };
        return devices.iter().map(allocated).sum();
    }
    if devices[0].backend() != "cuda" {
        return None;
    }
    let query = [
        "--query-compute-apps=pid,used_memory",
        "--format=csv,noheader,nounits",
    ];
    let output =
        String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout).ok()?;
    let ours = format!("{},", std::process::id());
    let mib = output
        .lines()
        .filter_map(|line| line.strip_prefix(&ours)?.trim().parse().ok());
    mib.map(|mib: usize| mib << 10).reduce(|sum, kib| sum + kib)
}

/// The first third of the run warms up. A leak lifts even the last third's least figure above the
/// first third's greatest, which a cache that comes and goes does not.
pub fn check_flat(samples: &[Sample]) -> Result<()> {
    let third = samples.len() / 3;
    let (early, late) = (&samples[..third], &samples[samples.len() - third..]);
    let mut grown = Vec::new();
    for (at, (name, allowed)) in MEASURES.into_iter().enumerate() {
        let before = early.iter().filter_map(|sample| sample.0[at]).max();
        let after = late.iter().filter_map(|sample| sample.0[at]).min();
        match before.zip(after) {
            Some((before, after)) if after > before + allowed => {
                grown.push(format!("{name} memory grew from {before} to {after} KiB"));
            }
            Some(_) => {}
            None => println!("{name} memory cannot be measured here, and was not checked"),
        }
    }
    if grown.is_empty() {
        return Ok(());
    }
    Err(Error::other(grown.join("; ")))
}

/// No pool may ever have reserved far more than its buffers' peak.
pub fn check_modest(devices: &[Device], threads: usize) -> Result<()> {
    // CUDA's pages are far larger than these buffers, and each thread's can keep one mapped.
    let pages = if devices[0].backend() == "cuda" {
        threads
    } else {
        0
    };
    let allowance = (64 + 32 * pages) << 20;
    for pool in devices.iter().flat_map(|it| [it.pool(), it.pinned_pool()]) {
        let stats = pool.stats();
        if stats.peak_reserved > stats.peak_in_use * 3 / 2 + allowance {
            return Err(Error::other(format!(
                "{pool:?} has reserved too much: {stats:?}"
            )));
        }
    }
    Ok(())
}

/// With every handle dropped, the pools must come to nothing. A prefetch may still be ending.
pub fn check_all_freed(devices: &[Device]) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(10);
    for pool in devices.iter().flat_map(|it| [it.pool(), it.pinned_pool()]) {
        pool.trim();
        while pool.stats().reserved > 0 {
            if Instant::now() > deadline {
                return Err(Error::other(format!(
                    "{pool:?} is left with {:?}",
                    pool.stats()
                )));
            }
            std::thread::sleep(Duration::from_millis(10));
            pool.trim();
        }
    }
    Ok(())
}
