//! How DLPack names a device.

use std::fmt;

/// A `DLDeviceType`: what kind of memory a tensor is in. It holds any of DLPack's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct DeviceType(pub i32);

impl DeviceType {
    /// `kDLCPU`.
    pub const CPU: Self = Self(1);
    /// `kDLCUDA`.
    pub const CUDA: Self = Self(2);
    /// `kDLExtDev`, which DLPack keeps for experiments. The simulator has it.
    pub const EXTENSION: Self = Self(12);
}

/// A `DLDevice`. As a pair of numbers, it is what `__dlpack_device__` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct DeviceId {
    /// The kind of device.
    pub device_type: DeviceType,
    /// Its number among those of that kind.
    pub index: i32,
}

impl DeviceId {
    /// The device `index` of `device_type`.
    pub const fn new(device_type: DeviceType, index: i32) -> Self {
        Self { device_type, index }
    }
}

impl From<DeviceId> for (i32, i32) {
    fn from(id: DeviceId) -> Self {
        (id.device_type.0, id.index)
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = self.index;
        match self.device_type {
            DeviceType::CPU => f.write_str("the host"),
            DeviceType::CUDA => write!(f, "CUDA device {index}"),
            DeviceType(other) => write!(f, "device {index} of DLPack's type {other}"),
        }
    }
}
