//! From logits to tokens, with every request's state on the device.

use super::clusters::Clusters;
use super::history::History;
use super::kernels::sample::{self, Kernels, SlotSettings};
use super::kernels::select::MAX_TOP_LOGPROBS;
use super::{Draw, Logit, Logprob, MAX_ROWS, MAX_WIDTH, Rows, Selector, Settings};
use super::{require, require_len, require_len_or_empty};
use crate::{Buffer, Carried, LaunchConfig, Queue, Result, Stream, View, ViewMut, Visitor};

/// An exact sampler. Each of its slots holds one sequence's settings, draw count and history.
///
/// A draw depends on the row's logits and its slot's state alone: not on the slot's number, the
/// batch, or the rows' alignment. Sampling advances that state on the device, so one graph serves
/// every step and every mix of requests.
///
/// ```no_run
/// use cuda_replay::ops::{Draw, Rows, Sampler, Settings};
/// # fn main() -> cuda_replay::Result<()> {
/// # let mut stream = cuda_replay::Stream::new(&cuda_replay::Device::new(0)?)?;
/// # let logits = stream.zeros::<f32>(32_000)?;
/// let mut sampler = Sampler::new(&mut stream, 1, 32_000)?;
/// let mut draws = stream.alloc::<Draw>(1)?;
/// let q = &mut stream.queue();
///
/// let settings = Settings { top_k: 50, top_p: 0.9, seed: 7, ..Settings::default() };
/// sampler.reset(q, 0, &settings, &[])?;
/// sampler.sample(q, Rows::new(&logits, 32_000)?, &mut draws)?;
/// let token = q.read(&draws)?[0].token()?;
/// # Ok(())
/// # }
/// ```
pub struct Sampler {
    kernels: Kernels,
    clusters: Clusters,
    selector: Selector,
    vocabulary: usize,
    settings: Buffer<SlotSettings>,
    draw_counts: Buffer<u64>,
    histories: Option<Buffer<u32>>,
    paths: Buffer<u64>,
}

/// The optional arguments of [`Sampler::sample_with`]. An empty view leaves one out.
#[derive(Debug)]
pub struct SampleOptions<'a> {
    /// Each row's slot, which is otherwise its own number. A row with a negative slot is inactive:
    /// nothing is written for it.
    pub slots: View<'a, i32>,
    /// For each row, `vocabulary.div_ceil(32)` words. Token `t` may be drawn if bit `t % 32` of
    /// word `t / 32` is set.
    pub allowed: View<'a, u32>,
    /// For each row, the drawn token's entry, then those of the `top_logprobs` likeliest tokens
    /// in order. It takes a second launch.
    pub logprobs: ViewMut<'a, Logprob>,
    /// From 0 to 20.
    pub top_logprobs: usize,
}

impl Default for SampleOptions<'_> {
    fn default() -> Self {
        Self {
            slots: View::empty(),
            allowed: View::empty(),
            logprobs: ViewMut::empty(),
            top_logprobs: 0,
        }
    }
}

/// How often a sampler has taken each of its internal paths. All are exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathCounts {
    /// Rows that took the argmax.
    pub greedy: u64,
    /// Rows with no top-k.
    pub whole_row: u64,
    /// Rows with a top-k up to 1,024, which are read once.
    pub shortlist: u64,
    /// Rows with a larger top-k, which are read several times.
    pub wide_top_k: u64,
    /// Rounds of proposals that top-p or min-p turned down.
    pub redrawn: u64,
    /// Extra histograms that a top-k took, because many tokens were close to the k-th.
    pub recounted: u64,
    /// Rows in which the k-th was one of more than 256 equal tokens.
    pub flooded: u64,
}

impl Sampler {
    /// A sampler with no penalties or biases. Its slots start with the default [`Settings`].
    ///
    /// # Errors
    /// If either size is 0 or over its limit, [`MAX_ROWS`] and [`MAX_WIDTH`], or the driver fails.
    pub fn new(stream: &mut Stream, slots: usize, vocabulary: usize) -> Result<Self> {
        require!(
            (1..=MAX_ROWS).contains(&slots),
            "slots",
            "there are {slots}, and must be from 1 to {MAX_ROWS}"
        );
        require!(
            (1..=MAX_WIDTH).contains(&vocabulary),
            "vocabulary",
            "it is {vocabulary}, and must be from 1 to {MAX_WIDTH}"
        );
        let device = stream.device().clone();
        let kernels = Kernels::load(&device)?;
        let settings = vec![Settings::default().for_device(vocabulary); slots];
        Ok(Self {
            clusters: Clusters::new(&device, &[&kernels.sample])?,
            kernels,
            selector: Selector::new(&device)?,
            vocabulary,
            settings: stream.upload(&settings)?.named("sampler settings"),
            draw_counts: stream.zeros(slots)?.named("sampler draw counts"),
            histories: None,
            paths: (stream.zeros(sample::SAMPLE_PATHS as usize)?).named("sampler path counts"),
        })
    }

    /// A sampler that takes penalties and biases too. A slot costs 4.5 bytes a token, and 4 KiB.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn with_penalties(stream: &mut Stream, slots: usize, vocabulary: usize) -> Result<Self> {
        let mut sampler = Self::new(stream, slots, vocabulary)?;
        let histories = stream.alloc(slots * History::words(vocabulary))?;
        sampler.histories = Some(histories.named("sampler histories"));
        Ok(sampler)
    }

    /// The number of slots.
    pub fn slots(&self) -> usize {
        self.settings.len()
    }

    /// The logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Starts a new sequence in `slot`. No address changes, so no graph is rebuilt.
    ///
    /// # Errors
    /// If the slot, a setting or a token is out of range, or the settings need penalties that
    /// this sampler was made without. The slot is then unchanged.
    pub fn reset(
        &mut self,
        q: &mut Queue,
        slot: usize,
        settings: &Settings,
        prompt: &[u32],
    ) -> Result<()> {
        self.resume(q, slot, settings, prompt, &[])
    }

    /// Puts a sequence in `slot` as if it had drawn `output` there, so that it goes on as it would
    /// have. This restores a preempted request, and rolls one back.
    ///
    /// # Errors
    /// As for [`reset`](Self::reset).
    pub fn resume(
        &mut self,
        q: &mut Queue,
        slot: usize,
        settings: &Settings,
        prompt: &[u32],
        output: &[u32],
    ) -> Result<()> {
        self.require_slot(slot)?;
        settings.validate()?;
        self.require_tokens("prompt", prompt.iter().copied())?;
        self.require_tokens("output", output.iter().copied())?;
        self.require_tokens("logit_bias", settings.logit_bias.iter().map(|bias| bias.0))?;
        if settings.needs_penalties() {
            let history = History::new(self.vocabulary, settings, prompt, output);
            self.write_history(q, slot, &history)?;
        }
        let settings = settings.for_device(self.vocabulary);
        q.write(self.settings.slice_mut(slot..=slot), &[settings])?;
        self.seek(q, slot, output.len() as u64)
    }

    /// Sets the number of draws that `slot` has made, which with its seed fixes the next one's
    /// random numbers. The penalties' counts stay.
    ///
    /// # Errors
    /// If there is no such slot.
    pub fn seek(&mut self, q: &mut Queue, slot: usize, draws: u64) -> Result<()> {
        self.require_slot(slot)?;
        q.write(self.draw_counts.slice_mut(slot..=slot), &[draws])
    }

    /// Draws a token for each row, with the slot of the same number. It leaves the logits alone.
    ///
    /// # Errors
    /// If the rows are not as wide as the vocabulary, outnumber the slots, or do not match `draws`.
    pub fn sample<'a, T: Logit>(
        &mut self,
        q: &mut Queue,
        logits: Rows<T>,
        draws: impl Into<ViewMut<'a, Draw>>,
    ) -> Result<()> {
        self.sample_with(q, logits, draws, SampleOptions::default())
    }

    /// [`sample`](Self::sample), with chosen slots, a mask or log-probabilities.
    ///
    /// # Errors
    /// As for that, or if an option's length does not match the rows.
    pub fn sample_with<'a, T: Logit>(
        &mut self,
        q: &mut Queue,
        logits: Rows<T>,
        draws: impl Into<ViewMut<'a, Draw>>,
        options: SampleOptions,
    ) -> Result<()> {
        let mut draws: ViewMut<i32> = draws.into().cast()?;
        self.require_shapes(logits, draws.len(), &options)?;
        let config = self.clusters.config(logits)?;
        // SAFETY: the shapes were checked above, the kernel checks the slots that it reads, and
        // only a slot whose history was written has settings that say so.
        unsafe {
            self.kernels.sample(
                q,
                config,
                logits.bytes()?,
                bytemuck::cast(logits.layout()),
                options.slots,
                options.allowed,
                &self.settings,
                &mut self.draw_counts,
                (self.histories.as_mut()).map_or_else(ViewMut::empty, Buffer::view_mut),
                &mut self.paths,
                &mut draws,
            )?;
        }
        if options.logprobs.is_empty() {
            return Ok(());
        }
        // SAFETY: the shapes were checked above.
        unsafe { self.selector.logprobs(q, logits, draws.as_view(), options) }
    }

    /// Reads the counts of the paths taken since the sampler was made.
    ///
    /// # Errors
    /// As for [`Queue::read`].
    pub fn path_counts(&self, q: &mut Queue) -> Result<PathCounts> {
        let counts = q.read(&self.paths)?;
        let count = |path: u32| counts[path as usize];
        Ok(PathCounts {
            greedy: count(sample::PATH_GREEDY),
            whole_row: count(sample::PATH_WHOLE_ROW),
            shortlist: count(sample::PATH_SHORTLIST),
            wide_top_k: count(sample::PATH_WIDE_TOP_K),
            redrawn: count(sample::PATH_REDRAWN),
            recounted: count(sample::PATH_RECOUNTED),
            flooded: count(sample::PATH_FLOODED),
        })
    }

    /// As [`Selector::force_blocks_per_row`].
    ///
    /// # Errors
    /// Unless `blocks` is 1, 2, 4, 8 or 16.
    pub fn force_blocks_per_row(&mut self, blocks: u32) -> Result<()> {
        self.clusters.force(blocks)?;
        self.selector.force_blocks_per_row(blocks)
    }

    fn write_history(&mut self, q: &mut Queue, slot: usize, history: &History) -> Result<()> {
        let Some(histories) = &mut self.histories else {
            let problem = "penalties and logit_bias need Sampler::with_penalties";
            return Err(crate::Error::invalid("settings", problem));
        };
        let words = History::words(self.vocabulary);
        let mut own = histories.slice_mut(slot * words..(slot + 1) * words);
        q.write(own.reborrow().slice(..history.head.len()), &history.head)?;
        if history.details.is_empty() {
            return Ok(());
        }
        let mut details = q.alloc(history.details.len())?;
        q.write(&mut details, &history.details)?;
        let config = LaunchConfig::linear(details.len(), 256);
        // SAFETY: `own` is a whole history, and `resume` has checked the tokens.
        unsafe { (self.kernels).set_details(q, config, &details, own, self.vocabulary as u32) }
    }

    fn require_slot(&self, slot: usize) -> Result<()> {
        let slots = self.slots();
        require!(
            slot < slots,
            "slot",
            "it is {slot}, and the sampler has {slots}"
        );
        Ok(())
    }

    fn require_tokens(&self, what: &'static str, tokens: impl Iterator<Item = u32>) -> Result<()> {
        match tokens.max() {
            Some(token) if token as usize >= self.vocabulary => {
                let problem = format!(
                    "token {token} is outside a vocabulary of {}",
                    self.vocabulary
                );
                Err(crate::Error::invalid(what, problem))
            }
            _ => Ok(()),
        }
    }

    fn require_shapes<T: Logit>(
        &self,
        logits: Rows<T>,
        draws: usize,
        options: &SampleOptions,
    ) -> Result<()> {
        let (rows, width, top) = (logits.count(), logits.width(), options.top_logprobs);
        require!(
            width == self.vocabulary,
            "logits",
            "a row has {width}, and the sampler's vocabulary is {}",
            self.vocabulary
        );
        require!(
            rows <= self.slots() || !options.slots.is_empty(),
            "logits",
            "there are {rows} rows, and the sampler has {} slots",
            self.slots()
        );
        require!(
            top <= MAX_TOP_LOGPROBS as usize,
            "top_logprobs",
            "it is {top}, and may be at most {MAX_TOP_LOGPROBS}"
        );
        require_len("draws", draws, rows, 1)?;
        require_len_or_empty("slots", options.slots.len(), rows, 1)?;
        require_len_or_empty("allowed", options.allowed.len(), rows, width.div_ceil(32))?;
        match top {
            0 => require_len_or_empty("logprobs", options.logprobs.len(), rows, 1),
            _ => require_len("logprobs", options.logprobs.len(), rows, top + 1),
        }
    }
}

// SAFETY: it owns these buffers, and sampling changes no host field.
unsafe impl Carried for Sampler {
    fn visit(&mut self, visitor: &mut Visitor) {
        self.settings.visit(visitor);
        self.draw_counts.visit(visitor);
        self.histories.visit(visitor);
        self.paths.visit(visitor);
    }
}
