//! The one kernel that sets conditions. It is PTX, so that the library needs no nvcc.

use std::sync::Mutex;

use crate::Result;
use crate::driver::{Device, Form, Kernel, LaunchConfig, Module, Work, lock};
use crate::record::Loop;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Select = 0,
    Enter = 1,
    Repeat = 2,
    Idle = 3,
}

impl From<Form> for Action {
    fn from(form: Form) -> Self {
        match form {
            Form::While => Self::Enter,
            Form::If | Form::Switch => Self::Select,
        }
    }
}

/// Whether the kernel waits on this device, and so may have programmatic edges.
pub(super) fn waits(device: &Device) -> bool {
    device.properties().compute_capability.0 >= 9
}

/// Calls `take` with the launch. With no `handle` it only counts, for a loop that the host drives.
pub(super) fn with_launch<T>(
    device: &Device,
    handle: Option<u64>,
    (action, control): (Action, Loop),
    take: impl FnOnce(Work<'_>) -> Result<T>,
) -> Result<T> {
    take(Work::Launch {
        kernel: &kernel(device, handle.is_some())?,
        config: LaunchConfig::new(1, 1),
        arguments: &[
            handle.unwrap_or(0),
            control.state,
            control.max_trips.into(),
            action as u64,
        ],
    })
}

/// Calls `take` with a launch that does nothing.
pub(super) fn with_idle_launch<T>(
    device: &Device,
    take: impl FnOnce(Work<'_>) -> Result<T>,
) -> Result<T> {
    let (state, max_trips) = (0, 0);
    with_launch(
        device,
        None,
        (Action::Idle, Loop { state, max_trips }),
        take,
    )
}

fn kernel(device: &Device, in_graph: bool) -> Result<Kernel> {
    static LOADED: Mutex<Vec<(Device, bool, Kernel)>> = Mutex::new(Vec::new());
    let mut loaded = lock(&LOADED);
    if let Some((.., kernel)) =
        (loaded.iter()).find(|(on, kind, _)| (on, *kind) == (device, in_graph))
    {
        return Ok(kernel.clone());
    }
    let module = Module::load(device, source(waits(device), in_graph).as_bytes())?;
    // SAFETY: `decide` has four parameters.
    let kernel = unsafe { module.kernel_with_arity("decide", 4) }?;
    loaded.push((device.clone(), in_graph, kernel.clone()));
    Ok(kernel)
}

fn source(waits: bool, in_graph: bool) -> String {
    let wanted = |line: &&str| {
        (waits || !line.ends_with("// sm_90")) && (in_graph || !line.ends_with("// graph"))
    };
    let lines: Vec<_> = include_str!("decide.ptx").lines().filter(wanted).collect();
    (lines.join("\n")).replace("TARGET", if waits { "sm_90" } else { "sm_70" })
}
