//! Checking mode finds the kernel that touches what it did not declare.

use cuda_replay::{Arg, Error, Replayer, Result, View};
use test_support::kernels::graphs_features::Kernels;

use crate::support::{Gpu, LEN, assert_fails, covering, host, seeded};

#[test]
#[ignore = "needs a GPU"]
fn a_sound_step_passes_and_takes_effect_once() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, mut expected) = (seeded(&mut stream, 0)?, host::seeded(0));
    for step in 0..4 {
        let first = replayer.check(&mut stream, |q| {
            // Half of this is never written, which is no mismatch.
            let mut scratch = q.alloc(2 * LEN)?;
            gpu.mix(q, &x, scratch.slice_mut(..LEN), step)?;
            gpu.stir(q, scratch.slice(..LEN), &mut x, 0)?;
            let first = q.read(x.slice(..1))?[0];
            gpu.advance(q, &mut x, first)?;
            Ok(first)
        })?;
        host::stir(&host::mixed(&expected, LEN, step), &mut expected, 0);
        assert_eq!(first, expected[0]);
        host::stir(&[], &mut expected, first);
        assert_eq!(stream.read(&x)?, expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_undeclared_write_is_a_mismatch_until_it_is_declared() -> Result<()> {
    let gpu = Gpu::take()?;
    let (k, mut stream, mut replayer) =
        (Kernels::load(&gpu.device)?, gpu.stream()?, Replayer::new());
    let (mut x, mut y) = (seeded(&mut stream, 0)?, seeded(&mut stream, 1)?);
    let table = stream.upload(&[x.address()])?;
    let mut check = |declared: bool| {
        replayer.check(&mut stream, |q| {
            gpu.advance(q, &mut x, 1)?;
            let writes = [Arg::writes(x.view_mut())];
            // SAFETY: the table's one buffer has `LEN` elements.
            q.touching(&writes[..declared.into()], |q| unsafe {
                k.add_through_table(q, covering(LEN), &table, 1, LEN as u32, 1)
            })?;
            gpu.mix(q, &x, &mut y, 0)
        })
    };
    let message = assert_fails!(check(false), Error::Mismatch { operation: 1, .. });
    assert!(message.contains("add_through_table"), "{message}");
    check(true)
}

#[test]
#[ignore = "needs a GPU"]
fn an_undeclared_read_is_a_mismatch() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, mut y) = (seeded(&mut stream, 0)?, seeded(&mut stream, 1)?);
    let checked = replayer.check(&mut stream, |q| {
        gpu.mix_after(1000, q, View::empty(), &mut x, 1)?;
        let (address, len) = (x.address(), LEN as u64);
        let arguments = [
            Arg::value(&address),
            Arg::value(&len),
            Arg::writes(y.view_mut()),
            Arg::value(&len),
            Arg::value(&0u32),
        ];
        // SAFETY: both buffers have `LEN` elements.
        unsafe { q.launch(&gpu.kernels.stir_plain, covering(LEN), &arguments) }
    });
    let message = assert_fails!(checked, Error::Mismatch { operation: 1, .. });
    assert!(message.contains("stir_plain"), "{message}");
    Ok(())
}
