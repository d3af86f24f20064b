//! The findings, for a person to read.

use std::fmt::{self, Display, Formatter};

use super::findings::{Backend, Device, Findings, Route};

const PATHS: [(&str, &str); 7] = [
    ("NVL", "NVLink"),
    ("PIX", "at most one PCIe switch"),
    ("PXB", "several PCIe switches"),
    ("PHB", "a host bridge"),
    ("NODE", "several host bridges of one NUMA node"),
    ("SYS", "across sockets"),
    ("?", "unknown"),
];

impl Display for Findings {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "gpulane {}", self.version)?;
        for backend in &self.backends {
            write_devices(f, backend)?;
            write_matrix(f, backend)?;
        }
        if !self.libraries.is_empty() {
            writeln!(f, "\nNVIDIA's libraries")?;
        }
        for library in &self.libraries {
            let (version, path) = (or_dash(&library.version), or_dash(&library.path));
            write!(f, "  {:8}  ", library.name)?;
            match &library.error {
                Some(error) => {
                    writeln!(f, "not usable; needed for {}", library.needed_for)?;
                    write_indented(f, 12, error)?;
                }
                None => writeln!(f, "{version:14}  {}", printable(&path))?,
            }
        }
        if !self.settings.is_empty() {
            writeln!(f, "\nSettings")?;
        }
        for (name, value) in &self.settings {
            writeln!(f, "  {}", printable(&format!("{name}={value}")))?;
        }
        match (&self.trial.device, &self.trial.error) {
            (device, None) => writeln!(f, "\nA test kernel ran on {}.", or_dash(device)),
            (device, Some(error)) => {
                let device = device.as_deref().unwrap_or("any device");
                writeln!(f, "\nA test kernel could not run on {device}:")?;
                write_indented(f, 2, error)
            }
        }
    }
}

fn write_devices(f: &mut Formatter<'_>, backend: &Backend) -> fmt::Result {
    writeln!(f, "\nDevices of {}", backend.name)?;
    if let Some(error) = &backend.error {
        return write_indented(f, 2, error);
    }
    let row = |device: &Device| {
        let gibibytes = |bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
        vec![
            device.id.clone(),
            printable(&device.name),
            device.kind.into(),
            or_dash(&device.memory_bytes.map(gibibytes)),
            or_dash(&device.multiprocessors),
            or_dash(&device.compute_capability),
            or_dash(&device.pci_address),
            or_dash(&device.numa_node),
            if device.gpudirect_rdma { "yes" } else { "no" }.into(),
        ]
    };
    let head = [
        "",
        "name",
        "kind",
        "memory",
        "SMs",
        "compute",
        "PCI",
        "NUMA",
        "GPUDirect RDMA",
    ];
    let head = head.map(String::from).to_vec();
    write_table(f, head, backend.devices.iter().map(row))
}

fn write_matrix(f: &mut Formatter<'_>, backend: &Backend) -> fmt::Result {
    let devices = &backend.devices;
    if devices.is_empty() {
        return Ok(());
    }
    let level = or_dash(&backend.peer_level);
    writeln!(f, "\nPaths of {}, at peer level {level}", backend.name)?;
    let ids = devices.iter().map(|device| device.id.clone());
    let head = [String::new()].into_iter().chain(ids).collect();
    let row = |device: &Device| {
        let cells = device.routes.iter().map(|route| cell(route.as_ref()));
        [device.id.clone()].into_iter().chain(cells).collect()
    };
    write_table(f, head, devices.iter().map(row))?;

    let routes = || devices.iter().flat_map(|device| &device.routes).flatten();
    let marks = [
        ("!", "no peer access, so copies go through the host"),
        ("*", "past the peer level, so copies go through the host"),
    ];
    let mut shown = PATHS
        .into_iter()
        .chain(marks)
        .filter(|(sign, _)| routes().any(|route| cell(Some(route)).contains(sign)));
    shown.try_for_each(|(sign, meaning)| writeln!(f, "  {sign}: {meaning}"))
}

fn cell(route: Option<&Route>) -> String {
    let Some(route) = route else {
        return "-".into();
    };
    let mark = match (route.peer_access, route.direct) {
        (false, _) => "!",
        (true, false) => "*",
        (true, true) => "",
    };
    format!("{}{mark}", route.path.as_deref().unwrap_or("?"))
}

fn write_table(
    f: &mut Formatter<'_>,
    head: Vec<String>,
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let rows: Vec<_> = [head].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths);
        let line: String = cells
            .map(|(cell, width)| format!("  {cell:width$}"))
            .collect();
        writeln!(f, "{}", line.trim_end())
    })
}

fn write_indented(f: &mut Formatter<'_>, indent: usize, text: &str) -> fmt::Result {
    text.lines()
        .try_for_each(|line| writeln!(f, "{:indent$}{}", "", printable(line)))
}

fn or_dash(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

/// Names and settings come from outside, and must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

#[cfg(all(test, feature = "mock"))]
mod tests {
    use gpulane::{PeerLevel, PeerPath};

    use super::*;

    #[test]
    fn the_matrix_marks_each_way_that_goes_through_the_host_and_says_why() {
        let mock = gpulane::mock::Mock::builder()
            .devices(3)
            .paths(|_, peer| [None, Some(PeerPath::NvLink), Some(PeerPath::AcrossSockets)][peer])
            .peer_access(|device, peer| (device, peer) != (2, 0))
            .build();
        let devices = mock.devices().unwrap();
        let level = PeerLevel::UpTo(PeerPath::HostBridge);
        let examine =
            |device: &gpulane::Device| Device::examine(&device.with_peer_level(level), &devices);
        struct Matrix(Backend);
        impl Display for Matrix {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                write_matrix(f, &self.0)
            }
        }
        let matrix = Matrix(Backend {
            name: "mock",
            error: None,
            peer_level: Some(level.to_string()),
            devices: devices.iter().map(examine).collect(),
        });
        let expected = "
Paths of mock, at peer level PHB
          mock:0  mock:1  mock:2
  mock:0  -       NVL     SYS*
  mock:1  NVL     -       SYS*
  mock:2  SYS!    SYS*    -
  NVL: NVLink
  SYS: across sockets
  !: no peer access, so copies go through the host
  *: past the peer level, so copies go through the host
";
        assert_eq!(matrix.to_string(), expected);
    }
}
