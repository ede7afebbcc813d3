//! Changing one scalar of a frozen graph.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Weak;

use bytemuck::Pod;

use super::Graph;
use crate::driver::{Arg, Kernel, Watch, Work};
use crate::record::{Command, Recording};
use crate::{Error, Result};

/// One by-value argument of one launch in a [`Graph`].
#[derive(Clone, Debug)]
pub struct Argument<T> {
    graph: Weak<Watch>,
    /// In each phase, the operation and the words of its arguments.
    places: Vec<(usize, Range<usize>)>,
    value: PhantomData<fn(T)>,
}

impl Graph {
    /// Picks the argument at `parameter` in the `nth` launch of `kernel`, both counted from 0.
    ///
    /// # Errors
    /// If there is no such launch, `T` does not fit the parameter, or the parameter is memory.
    pub fn argument<T: Pod>(
        &self,
        kernel: &Kernel,
        nth: usize,
        parameter: usize,
    ) -> Result<Argument<T>> {
        if let Some(problem) = kernel.argument_refusal(parameter, &Arg::value(&T::zeroed())) {
            return Err(kernel.refuse(problem));
        }
        let places =
            (self.phases.iter()).map(|(_, phase)| locate(&phase.recording, kernel, nth, parameter));
        Ok(Argument {
            graph: self.footprint.identity(),
            places: places.collect::<Result<_>>()?,
            value: PhantomData,
        })
    }

    /// Changes an argument for later launches.
    ///
    /// # Safety
    /// The launch must be as sound with `value` as it was with the value that it was recorded with.
    #[doc(alias = "cuGraphExecNodeSetParams")]
    pub unsafe fn set<T: Pod>(&mut self, argument: &Argument<T>, value: T) -> Result<()> {
        if !argument.graph.ptr_eq(&self.footprint.identity()) {
            return Err(Error::invalid("argument", "it belongs to another graph"));
        }
        for ((_, phase), (index, words)) in self.phases.iter_mut().zip(&argument.places) {
            let words = &mut phase.recording.arguments_mut(*index)[words.clone()];
            bytemuck::cast_slice_mut(words)[..size_of::<T>()]
                .copy_from_slice(bytemuck::bytes_of(&value));
            phase.update(*index)?;
        }
        Ok(())
    }
}

fn locate(
    recording: &Recording,
    wanted: &Kernel,
    nth: usize,
    parameter: usize,
) -> Result<(usize, Range<usize>)> {
    let refuse = |problem: &str| Error::invalid("argument", format!("{} {problem}", wanted.name()));
    let mut launches = (0..recording.len()).filter_map(|index| match recording.command(index) {
        Command::Work(Work::Launch {
            kernel, arguments, ..
        }) if kernel.raw() == wanted.raw() => Some((index, arguments)),
        _ => None,
    });
    let (index, arguments) = launches
        .nth(nth)
        .ok_or_else(|| refuse(&format!("has no launch {nth}")))?;
    if recording.is_repeated(index) {
        return Err(refuse(
            "is in a loop that swaps buffers; keep the value in device memory",
        ));
    }
    let end_of = |count| wanted.unpack(arguments).take(count).map(<[u64]>::len).sum();
    let words = end_of(parameter)..end_of(parameter + 1);
    if (recording.accesses_of(index).iter())
        .any(|a| a.is_memory() && a.start == arguments[words.start])
    {
        return Err(refuse(&format!("takes memory as argument {parameter}")));
    }
    Ok((index, words))
}
