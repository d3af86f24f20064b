//! Which backend and device a program runs on.

use std::fmt;
use std::str::FromStr;
use std::sync::Mutex;

use gpu_core::backend::setting;
use gpu_core::internal::lock;
use gpu_core::{Capability, Device, DeviceKind, Error, ErrorKind, Result};

type Open = fn() -> Result<Vec<Device>>;

/// gpulane's own backends, best first. Each has a feature of the same name.
const BUILT_IN: &[(&str, Option<Open>)] = &[("cuda", CUDA), ("wgpu", WGPU), ("mock", MOCK)];

#[cfg(feature = "cuda")]
const CUDA: Option<Open> = Some(gpu_cuda::devices);
#[cfg(not(feature = "cuda"))]
const CUDA: Option<Open> = None;

#[cfg(feature = "wgpu")]
const WGPU: Option<Open> = Some(gpu_wgpu::devices);
#[cfg(not(feature = "wgpu"))]
const WGPU: Option<Open> = None;

#[cfg(feature = "mock")]
const MOCK: Option<Open> = Some(|| {
    static DEVICES: std::sync::OnceLock<Result<Vec<Device>>> = std::sync::OnceLock::new();
    DEVICES
        .get_or_init(|| gpu_mock::Mock::builder().devices(2).build().devices())
        .clone()
});
#[cfg(not(feature = "mock"))]
const MOCK: Option<Open> = None;

static REGISTERED: Mutex<Vec<(&str, Open)>> = Mutex::new(Vec::new());

/// The device that `GPULANE_DEVICE` names, such as `cuda:1`, `wgpu` or `mock`. If that is not set,
/// it is the best real device, and never the simulator.
///
/// # Errors
///
/// `InvalidArgument` if the setting is mistyped. `Unavailable`, with what was tried, if there is no
/// such device: a backend that is asked for by name never falls back to another.
pub fn default_device() -> Result<Device> {
    Choice::from_settings()?.device()
}

/// Every device of the backend that [`default_device`] uses. Each call gives the same ones.
///
/// Unless the backend is named, software drivers are left out where there is a GPU.
pub fn devices() -> Result<Vec<Device>> {
    Choice::from_settings()?.devices()
}

/// The names of the backends in this program, in the order in which they are tried.
pub fn backends() -> Vec<&'static str> {
    available().into_iter().map(|(name, _)| name).collect()
}

/// Lets `GPULANE_DEVICE` choose a backend from another crate, and has it tried before gpulane's own.
///
/// `open` gives its devices, the same ones each time: keep what [`Device::open`] returned.
///
/// # Errors
///
/// `InvalidArgument` unless `name` is new, and is made of lower-case letters, digits, `-` and `_`.
pub fn register_backend(name: &'static str, open: fn() -> Result<Vec<Device>>) -> Result<()> {
    let mut registered = lock(&REGISTERED);
    let taken = BUILT_IN.iter().any(|(other, _)| *other == name)
        || registered.iter().any(|(other, _)| *other == name);
    if taken
        || name.is_empty()
        || !name
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
    {
        let message = format!(
            "a backend cannot be named {name:?}; use a new name of lower-case letters, digits, `-` and `_`"
        );
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    registered.push((name, open));
    Ok(())
}

fn available() -> Vec<(&'static str, Open)> {
    let mut all = lock(&REGISTERED).clone();
    all.extend(
        BUILT_IN
            .iter()
            .filter_map(|&(name, open)| Some((name, open?))),
    );
    all
}

/// A backend and a device, as `GPULANE_DEVICE` or a flag of your own names them.
///
/// It parses from `backend` or `backend:index`, in any letter case and with stray spaces. The default
/// names nothing, and so takes the best real device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    backend: Option<&'static str>,
    index: Option<usize>,
}

impl Choice {
    /// What `GPULANE_DEVICE` names.
    pub fn from_settings() -> Result<Self> {
        let mistyped = |cause: Error| Error::caused_by(cause.kind(), "GPULANE_DEVICE", cause);
        setting("GPULANE_DEVICE").map_or(Ok(Self::default()), |text| text.parse().map_err(mistyped))
    }

    /// The backend that was named, if any.
    pub fn backend(&self) -> Option<&'static str> {
        self.backend
    }

    /// The device that was named, if any.
    pub fn index(&self) -> Option<usize> {
        self.index
    }

    /// The device that was named, or else the backend's first.
    pub fn device(&self) -> Result<Device> {
        Ok(self.devices()?.swap_remove(self.index.unwrap_or(0)))
    }

    /// Every device of the backend, of which there is at least one.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let Some(name) = self.backend else {
            return best(available());
        };
        let Some((_, open)) = available().into_iter().find(|(other, _)| *other == name) else {
            return Err(unavailable(format_args!(
                "this program was built without {name}; turn on gpulane's `{name}` feature"
            )));
        };
        let devices = open()?;
        match (devices.len(), self.index.unwrap_or(0)) {
            (0, _) => Err(unavailable(format_args!("{name} has no device"))),
            (count, index) if index >= count => Err(unavailable(format_args!(
                "there is no {name}:{index}; the last device of {name} is {name}:{}",
                count - 1
            ))),
            _ => Ok(devices),
        }
    }
}

/// The GPUs of the first backend that has any, or failing that a software driver. So a card that
/// both CUDA and wgpu see is used once, through CUDA, unless it is too old for WGSL there.
fn best(backends: Vec<(&str, Open)>) -> Result<Vec<Device>> {
    let (mut too_old, mut software, mut tried) = (None, None, String::new());
    for (name, open) in backends.into_iter().filter(|(name, _)| *name != "mock") {
        match open().map(|devices| (devices.first().map(|device| device.info().kind), devices)) {
            // A scheduler hides cards with this variable, which means nothing to Vulkan.
            Ok((Some(DeviceKind::Gpu), _))
                if name == "wgpu" && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() =>
            {
                tried += "\n  wgpu: not used, since CUDA_VISIBLE_DEVICES is set; ask for it with GPULANE_DEVICE=wgpu"
            }
            Ok((Some(DeviceKind::Gpu), devices))
                if name == "cuda" && !devices.iter().any(|it| it.supports(Capability::Wgsl)) =>
            {
                too_old = Some(devices)
            }
            Ok((Some(DeviceKind::Gpu), mut devices)) => {
                // Work that is shared among all devices would go at a software driver's pace.
                devices.retain(|device| device.info().kind == DeviceKind::Gpu);
                return Ok(devices);
            }
            Ok((Some(DeviceKind::Software), devices)) => software = software.or(Some(devices)),
            Ok(_) => tried += &format!("\n  {name}: no real device"),
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tried += &format!("\n  {name}: {error}")
            }
            Err(error) => return Err(error),
        }
    }
    if tried.is_empty() {
        tried += "\n  this program was built with no backend; turn on gpulane's `cuda` or `wgpu` feature";
    }
    too_old.or(software).ok_or_else(|| {
        unavailable(format_args!(
            "no GPU was found{tried}\nhelp: set GPULANE_DEVICE=mock to run on the simulator"
        ))
    })
}

fn unavailable(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, index) = text
            .split_once(':')
            .map_or((text, None), |(name, index)| (name, Some(index)));
        let mut names = backends();
        names.extend(
            BUILT_IN
                .iter()
                .filter(|(_, open)| open.is_none())
                .map(|(name, _)| *name),
        );
        let backend = names
            .iter()
            .copied()
            .find(|known| known.eq_ignore_ascii_case(name.trim()));
        match (backend, index.map(|index| index.trim().parse()).transpose()) {
            (Some(_), Ok(index)) => Ok(Self { backend, index }),
            _ => {
                let message = format!(
                    "{text:?} names no device; use one of {}, with a number if you like, as in cuda:1",
                    names.join(", ")
                );
                Err(Error::new(ErrorKind::InvalidArgument, message))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letter_case_and_stray_spaces_are_accepted() {
        assert_eq!(
            " CUDA : 1 ".parse::<Choice>().unwrap(),
            Choice {
                backend: Some("cuda"),
                index: Some(1)
            }
        );
        assert_eq!(
            "Mock".parse::<Choice>().unwrap(),
            Choice {
                backend: Some("mock"),
                index: None
            }
        );
    }

    #[test]
    fn a_mistyped_choice_is_refused_in_one_line_that_lists_the_backends() {
        for text in [
            "cdua", "cuda:", "cuda:-1", "cuda:one", "cuda:0:0", ":0", "cuda\n2",
        ] {
            let error = text.parse::<Choice>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{text}");
            assert!(
                error.to_string().contains("mock") && !error.to_string().contains('\n'),
                "{error}"
            );
        }
    }

    #[test]
    fn cuda_gives_way_on_a_card_that_has_no_wgsl_there_but_not_to_software() {
        fn open<const GPU: bool, const WGSL: bool>() -> Result<Vec<Device>> {
            let describe = |info: &mut gpu_core::DeviceInfo| {
                info.kind = if GPU {
                    DeviceKind::Gpu
                } else {
                    DeviceKind::Software
                };
                info.capabilities.retain(|_| WGSL);
            };
            Ok(vec![
                gpu_testkit::Null {
                    describe,
                    ..Default::default()
                }
                .device()?,
            ])
        }
        let has_wgsl = |other: Open| {
            let chosen = best(vec![("cuda", open::<true, false>), ("other", other)]);
            chosen.unwrap()[0].supports(Capability::Wgsl)
        };
        assert!(has_wgsl(open::<true, true>) && !has_wgsl(open::<false, true>));
    }

    #[test]
    fn an_outside_backend_can_be_chosen_by_name_and_never_falls_back() {
        register_backend("outside", || Err(unavailable("no card is plugged in"))).unwrap();
        assert_eq!(
            "Outside"
                .parse::<Choice>()
                .unwrap()
                .device()
                .unwrap_err()
                .to_string(),
            "no card is plugged in"
        );
        for name in ["outside", "cuda", "", "Upper", "a:b"] {
            assert_eq!(
                register_backend(name, || Ok(Vec::new()))
                    .unwrap_err()
                    .kind(),
                ErrorKind::InvalidArgument
            );
        }
    }
}
