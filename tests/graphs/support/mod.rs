//! The GPU with safe launchers, and the comparison that most tests make.

pub mod footprint;
pub mod host;
pub mod ptx;
pub mod spy;

use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, thread};

use cuda_replay::{
    Buffer, Device, Graph, LaunchConfig, Queue, Replayer, Result, Stream, View, ViewMut,
};
use test_support::kernels::graphs::Kernels;

/// The length of most buffers.
pub const LEN: usize = 256;
/// Long enough for the host to queue everything that follows.
pub const STALL_US: u32 = 20_000;
/// Long enough for any kernel that is free to overtake.
pub const SLOW_US: u32 = 200;

/// Asserts that a result is an error of the given pattern, and evaluates to its message.
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match &$result {
            Err(error @ $pattern) $(if $guard)? => error.to_string(),
            Err(error) => panic!("expected {}, got {error:?}", stringify!($pattern)),
            Ok(_) => panic!("expected {}, got success", stringify!($pattern)),
        }
    };
}
pub(crate) use assert_fails;

/// `count`, or less under `CUDA_REPLAY_TEST_DIVISOR`.
pub fn scaled(count: usize) -> usize {
    let divisor = env::var("CUDA_REPLAY_TEST_DIVISOR").map_or(1, |text| {
        text.parse()
            .expect("CUDA_REPLAY_TEST_DIVISOR is a whole number")
    });
    count.div_ceil(divisor)
}

/// What `work` returns for each index below `count`, each on a thread of its own.
pub fn on_threads<R: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count)
            .map(|index| scope.spawn(move || work(index)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// A buffer of `LEN` elements that holds `host::seeded(seed)`.
pub fn seeded(stream: &mut Stream, seed: u32) -> Result<Buffer<u32>> {
    stream.upload(&host::seeded(seed))
}

/// The first GPU, held by one test at a time, since some fill it or measure its free memory.
pub struct Gpu {
    pub device: Device,
    pub kernels: Kernels,
    _turn: MutexGuard<'static, ()>,
}

impl Gpu {
    pub fn take() -> Result<Self> {
        Self::take_with(|| Device::new(0))
    }

    pub fn take_with(open: impl FnOnce() -> Result<Device>) -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let device = open()?;
        Ok(Self {
            kernels: Kernels::load(&device)?,
            device,
            _turn,
        })
    }

    pub fn stream(&self) -> Result<Stream> {
        Stream::new(&self.device)
    }

    /// Runs `step` on two equal states, eagerly and through a new Replayer, and asserts after each
    /// of `steps` steps that `observe` finds no difference.
    pub fn compare<S, O: PartialEq + Debug>(
        &self,
        steps: u32,
        new_state: impl Fn(&mut Stream) -> Result<S>,
        step: impl Fn(&mut Queue, &mut S, u32) -> Result<()>,
        observe: impl Fn(&mut Stream, &S) -> Result<O>,
    ) -> Result<Replayer> {
        let (mut plain, mut stream, mut replayer) =
            (self.stream()?, self.stream()?, Replayer::new());
        let (mut eager, mut replayed) = (new_state(&mut plain)?, new_state(&mut stream)?);
        for index in 0..steps {
            step(&mut plain.queue(), &mut eager, index)?;
            replayer.run(&mut stream, |q| step(q, &mut replayed, index))?;
            let expected = observe(&mut plain, &eager)?;
            assert_eq!(observe(&mut stream, &replayed)?, expected, "step {index}");
        }
        Ok(replayer)
    }

    /// Overwrites `y` with `host::mixed`.
    pub fn mix<'a>(
        &self,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        self.mix_after(0, q, x, y, salt)
    }

    /// `mix` that triggers its dependents, and then sleeps before it reads or writes.
    pub fn mix_after<'a>(
        &self,
        delay_us: u32,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        let y = y.into();
        // SAFETY: the kernel stays inside its views.
        unsafe { self.kernels.mix(q, covering(y.len()), x, y, salt, delay_us) }
    }

    /// Updates `y` as `host::stir` does.
    pub fn stir<'a>(
        &self,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        self.stir_after(0, q, x, y, salt)
    }

    /// `stir` that triggers its dependents, and then sleeps before it reads or writes.
    pub fn stir_after<'a>(
        &self,
        delay_us: u32,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        let y = y.into();
        // SAFETY: the kernel stays inside its views.
        unsafe {
            self.kernels
                .stir(q, covering(y.len()), x, y, salt, delay_us)
        }
    }

    /// `stir` that reads `x` before it waits.
    pub fn stir_early<'a>(
        &self,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        let y = y.into();
        // SAFETY: the kernel stays inside its views.
        unsafe { self.kernels.stir_early(q, covering(y.len()), x, y, salt) }
    }

    /// `stir` that never waits.
    pub fn stir_plain<'a>(
        &self,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let (x_len, y_len) = (x.len(), y.len());
        // SAFETY: the lengths are those of the views.
        unsafe {
            self.kernels
                .stir_plain(q, covering(y_len), x, x_len as _, y, y_len as _, salt)
        }
    }

    /// `stir` with no input.
    pub fn advance<'a>(
        &self,
        q: &mut Queue,
        y: impl Into<ViewMut<'a, u32>>,
        salt: u32,
    ) -> Result<()> {
        self.stir(q, View::empty(), y, salt)
    }

    /// Holds up the stream, and whatever uses `y` next, for `STALL_US`.
    pub fn stall<'a>(&self, q: &mut Queue, y: impl Into<ViewMut<'a, u32>>) -> Result<()> {
        // SAFETY: the kernel touches no memory.
        unsafe { self.kernels.stall(q, covering(1), y, STALL_US) }
    }

    /// Adds one to `trips`, and sets `go` to whether that is still under `target`.
    pub fn count_trip<'a>(
        &self,
        q: &mut Queue,
        trips: impl Into<ViewMut<'a, u32>>,
        target: impl Into<View<'a, u32>>,
        go: ViewMut<'a, u32>,
    ) -> Result<()> {
        // SAFETY: the kernel stays inside its views.
        unsafe { self.kernels.count_trip(q, covering(1), trips, target, go) }
    }

    /// Sets `selector` to `x[0] % choices`.
    pub fn pick<'a>(
        &self,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        selector: ViewMut<'a, u32>,
        choices: u32,
    ) -> Result<()> {
        // SAFETY: the kernel stays inside its views.
        unsafe { self.kernels.pick(q, covering(1), x, selector, choices) }
    }

    /// Appends the last element of `x` to `log`, whose first element is the count so far.
    pub fn log_last<'a>(
        &self,
        q: &mut Queue,
        x: impl Into<View<'a, u32>>,
        log: impl Into<ViewMut<'a, u32>>,
    ) -> Result<()> {
        // SAFETY: the kernel stays inside its views.
        unsafe { self.kernels.log_last(q, covering(1), x, log) }
    }
}

/// A thread to each element, up to a grid that leaves room for others.
pub fn covering(len: usize) -> LaunchConfig {
    LaunchConfig::linear(len.min(1 << 16), 128)
}

/// Whether each edge of a frozen graph is programmatic, as `(from, to, programmatic)` in order.
pub fn edges_of(graph: &Graph) -> Vec<(usize, usize, bool)> {
    let edges = graph.explain().edges();
    let mut edges: Vec<_> = edges
        .iter()
        .map(|edge| (edge.from, edge.to, edge.programmatic))
        .collect();
    edges.sort_unstable();
    edges
}
