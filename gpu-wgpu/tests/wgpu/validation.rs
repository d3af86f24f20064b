//! Every other test fails if the validation layer speaks. This one fails if it could not.

use gpu_core::Result;

use crate::lab::{Lab, skipped};

crate::cases![the_validation_layer_is_heard_when_it_has_something_to_say];

#[cfg(target_os = "linux")]
fn the_validation_layer_is_heard_when_it_has_something_to_say(lab: &Lab) -> Result<()> {
    use gpu_wgpu::v31::wgpu::{self, hal, hal::Device as _};

    if !std::fs::read_to_string("/proc/self/maps")?.contains("VkLayer_khronos_validation") {
        return Err(skipped("Vulkan's validation layer is not installed"));
    }
    // To leak an object is against the rules, and harms nothing.
    let (device, queue) = lab.own_device(wgpu::Limits::default());
    let descriptor = wgpu::QuerySetDescriptor {
        label: None,
        ty: wgpu::QueryType::Occlusion,
        count: 1,
    };
    // SAFETY: the descriptor is valid, and nothing is destroyed through the handle.
    let leaked = unsafe {
        let raw = device.as_hal::<hal::api::Vulkan>().unwrap();
        raw.create_query_set(&descriptor)
    };
    assert!(leaked.is_ok());
    drop((device, queue));

    let complaints = crate::witness::take_complaints();
    assert!(
        complaints
            .iter()
            .any(|text| text.contains("vkDestroyDevice")),
        "{complaints:?}"
    );
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn the_validation_layer_is_heard_when_it_has_something_to_say(_: &Lab) -> Result<()> {
    Err(skipped("this looks for the layer as only Linux can"))
}
