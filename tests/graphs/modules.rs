//! Modules loaded at run time, and the checks on their kernels' arguments.

use std::{ptr, slice};

use cuda_replay::{
    Arg, Device, Error, Kernel, LaunchConfig, Module, Queue, Replayer, Result, Stream, sys,
};
use test_support::kernels::graphs::Kernels;

use crate::support::{Gpu, LEN, assert_fails, covering, host, ptx, seeded};

/// The driver's own compilation of `ptx`.
fn cubin_of(device: &Device, ptx: &str) -> Result<Vec<u8>> {
    let (driver, mut text) = (device.bind()?, format!("{ptx}\0").into_bytes());
    let (mut linker, mut cubin, mut size) = (ptr::null_mut(), ptr::null_mut(), 0);
    let (kind, no_options, no_values) = (
        sys::CUjitInputType::CU_JIT_INPUT_PTX,
        ptr::null_mut(),
        ptr::null_mut(),
    );
    // SAFETY: the text ends in a zero, and the cubin is copied before its linker is destroyed.
    unsafe {
        driver.cuLinkCreate_v2(0, no_options, no_values, &mut linker)?;
        driver.cuLinkAddData_v2(
            linker,
            kind,
            text.as_mut_ptr().cast(),
            text.len(),
            ptr::null(),
            0,
            no_options,
            no_values,
        )?;
        driver.cuLinkComplete(linker, &mut cubin, &mut size)?;
        let bytes = slice::from_raw_parts(cubin.cast::<u8>(), size).to_vec();
        driver.cuLinkDestroy(linker)?;
        Ok(bytes)
    }
}

/// Launches a `copy_words` eagerly and through a Replayer, and returns both results.
///
/// # Safety
/// If the arguments are accepted, they must be a source, a destination and a length that both have.
unsafe fn launch_both_ways(
    stream: &mut Stream,
    kernel: &Kernel,
    arguments: &[Arg],
) -> [Result<()>; 2] {
    // SAFETY: the caller vouches for the arguments.
    let launch =
        |q: &mut Queue| unsafe { q.launch(kernel, LaunchConfig::new(1, LEN as u32), arguments) };
    [
        launch(&mut stream.queue()),
        Replayer::new().run(stream, launch),
    ]
}

#[test]
#[ignore = "needs a GPU"]
fn ptx_and_cubins_load_as_people_save_them() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let text = ptx::copy_words("copy");
    let cubin = cubin_of(&gpu.device, &text)?;
    let shifted = [&[0], &cubin[..]].concat();
    let (terminated, windows) = (
        format!("{text}\0"),
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
    );
    let images = [
        ("PTX", text.as_bytes()),
        ("PTX with a final zero", terminated.as_bytes()),
        ("PTX with a BOM and CRLF", windows.as_bytes()),
        ("a cubin", &cubin),
        ("a cubin at an odd address", &shifted[1..]),
    ];
    for (seed, (kind, image)) in (0..).zip(images) {
        println!("{kind}");
        let copy = Module::load(&gpu.device, image)?.kernel("copy")?;
        let (x, mut y) = (seeded(&mut stream, seed)?, stream.zeros::<u32>(LEN)?);
        let arguments = [
            Arg::reads(x.view()),
            Arg::writes(y.view_mut()),
            Arg::value(&(LEN as u32)),
        ];
        // SAFETY: both buffers have `LEN` elements.
        unsafe { launch_both_ways(&mut stream, &copy, &arguments) }
            .into_iter()
            .collect::<Result<()>>()?;
        assert_eq!(stream.read(&y)?, host::seeded(seed));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_fatbins_kernel_takes_views_and_checks_its_parameters_at_load() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mix = Module::load(&gpu.device, Kernels::image())?.kernel("mix")?;
    assert_eq!(mix.name(), "mix");
    mix.expect_parameters(&[16, 16, 4, 4])?;
    assert_fails!(mix.expect_parameters(&[16, 16, 4]), Error::Arguments { .. });
    assert_fails!(
        mix.expect_parameters(&[16, 16, 8, 4]),
        Error::Arguments { .. }
    );

    let (x, mut y) = (seeded(&mut stream, 0)?, stream.zeros::<u32>(LEN)?);
    let arguments = [
        Arg::reads(x.slice(..7)),
        Arg::writes(y.view_mut()),
        Arg::value(&5u32),
        Arg::bytes(&[0; 4]),
    ];
    // SAFETY: `mix` stays inside its views.
    unsafe { stream.queue().launch(&mix, covering(LEN), &arguments) }?;
    assert_eq!(stream.read(&y)?, host::mixed(&host::seeded(0)[..7], LEN, 5));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn bad_images_and_unknown_kernels_are_refused() -> Result<()> {
    let gpu = Gpu::take()?;
    let text = ptx::copy_words("copy");
    let (cubin, fatbin) = (cubin_of(&gpu.device, &text)?, Kernels::image());
    for image in [
        &[],
        &b"not a module"[..],
        &cubin[..cubin.len() / 2],
        &fatbin[..fatbin.len() / 2],
        &fatbin[..6],
    ] {
        assert!(
            Module::load(&gpu.device, image).is_err(),
            "{} bytes",
            image.len()
        );
    }
    let misspelt = Module::load(&gpu.device, text.replace("ld.u32", "lod.u32").as_bytes());
    let message = assert_fails!(misspelt, Error::Invalid { .. });
    assert!(
        message.contains("lod"),
        "the compiler's log is missing from: {message}"
    );

    let module = Module::load(&gpu.device, text.as_bytes())?;
    let message = assert_fails!(module.kernel("paste"), Error::Invalid { .. });
    assert!(message.contains("paste"), "{message}");
    assert!(module.kernel("copy\0").is_err());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_count_and_sizes_of_arguments_are_always_checked() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let copy = Module::load(&gpu.device, ptx::copy_words("copy").as_bytes())?.kernel("copy")?;
    let (x, mut y) = (seeded(&mut stream, 0)?, stream.zeros::<u32>(LEN)?);
    let wrong_endings = [
        vec![],
        vec![Arg::value(&1u32), Arg::value(&1u32)],
        vec![Arg::value(&1u64)],
        vec![Arg::reads(x.view())],
    ];
    for ending in wrong_endings {
        let arguments: Vec<_> = [Arg::reads(x.view()), Arg::writes(y.view_mut())]
            .into_iter()
            .chain(ending)
            .collect();
        // SAFETY: the arguments are refused.
        for result in unsafe { launch_both_ways(&mut stream, &copy, &arguments) } {
            let message = assert_fails!(result, Error::Arguments { .. });
            assert!(message.contains("copy"), "{message}");
        }
    }
    assert_eq!(stream.read(&y)?, [0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_mangled_name_has_its_types_checked() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let copy = Module::load(&gpu.device, ptx::copy_words(ptx::MANGLED).as_bytes())?
        .kernel(ptx::MANGLED)?;
    let (ints, longs) = (stream.upload(&[7i32; 4])?, stream.upload(&[7i64; 4])?);
    let mut y = stream.zeros::<i32>(4)?;

    // SAFETY: every buffer has four elements or more.
    let mut launch = |arguments: &[Arg]| unsafe { launch_both_ways(&mut stream, &copy, arguments) };
    let refused = [
        launch(&[
            Arg::reads(longs.view()),
            Arg::writes(y.view_mut()),
            Arg::value(&4i32),
        ]),
        launch(&[
            Arg::reads(ints.view()),
            Arg::writes(y.view_mut()),
            Arg::value(&0f32),
        ]),
        launch(&[
            Arg::reads(ints.view()),
            Arg::reads(y.view()),
            Arg::value(&4i32),
        ]),
    ];
    for result in refused.into_iter().flatten() {
        assert_fails!(result, Error::Arguments { .. });
    }
    let accepted = launch(&[
        Arg::reads(ints.view()),
        Arg::writes(y.view_mut()),
        Arg::value(&4i32),
    ]);
    accepted.into_iter().collect::<Result<()>>()?;
    assert_eq!(stream.read(&y)?, [7; 4]);
    Ok(())
}
