//! The host's view of the batch, kept up to date from the log that the device writes.

use super::kernels::{
    AT_LENGTH, NEEDS_BLOCK, NO_CANDIDATE, RUNNING, STOPPED, Sequence, TOKEN_BITS,
};
use super::tokens::{Finish, Sender};
use crate::{Error, HostWords};
use std::sync::atomic::Ordering::Relaxed;

pub(super) struct Row {
    /// Equal to the device's record whenever the loop is not running.
    pub sequence: Sequence,
    pub sender: Sender,
    /// How many entries of its log this run has read.
    pub read: usize,
}

impl Row {
    fn take_entry(&mut self, entry: u32) {
        let sequence = &mut self.sequence;
        sequence.status = (entry >> TOKEN_BITS) as i32;
        if sequence.status == NO_CANDIDATE {
            let problem = format!(
                "those of position {} are all NaN or -inf, so no token can follow",
                sequence.position
            );
            return self.sender.send(Err(Error::invalid("logits", problem)));
        }
        sequence.token = entry & ((1 << TOKEN_BITS) - 1);
        sequence.position += 1;
        self.sender.send(Ok(sequence.token));
    }

    fn finish(&self, cancel: bool) -> Option<Finish> {
        match self.sequence.status {
            STOPPED => Some(Finish::Stop),
            AT_LENGTH => Some(Finish::Length),
            NO_CANDIDATE => Some(Finish::Failed),
            _ => (cancel || self.sender.is_cancelled()).then_some(Finish::Cancelled),
        }
    }
}

pub(super) struct Batch {
    rows: Vec<Option<Row>>,
    /// An entry for each step of a run and row, which is 0 until the device writes it. Each is
    /// one word and says all there is to say, so the device needs no fence.
    log: HostWords<u32>,
    /// Whether the device's records are behind.
    changed: bool,
}

impl Batch {
    pub fn new(rows: usize, log: HostWords<u32>) -> Self {
        Self {
            rows: (0..rows).map(|_| None).collect(),
            log,
            changed: false,
        }
    }

    pub fn get(&self, row: usize) -> Option<&Row> {
        self.rows.get(row)?.as_ref()
    }

    pub fn entry(&mut self, row: usize) -> &mut Option<Row> {
        self.changed = true;
        &mut self.rows[row]
    }

    /// Every row's record, if the host has changed any since the last call.
    pub fn take_changes(&mut self) -> Option<Vec<Sequence>> {
        let record = |row: &Option<Row>| row.as_ref().map(|row| row.sequence).unwrap_or_default();
        std::mem::take(&mut self.changed).then(|| self.rows.iter().map(record).collect())
    }

    pub fn any_running(&self) -> bool {
        self.with_status(RUNNING).next().is_some()
    }

    pub fn need_blocks(&self) -> Vec<usize> {
        self.with_status(NEEDS_BLOCK).collect()
    }

    fn with_status(&self, status: i32) -> impl Iterator<Item = usize> {
        (0..self.rows.len()).filter(move |&row| {
            self.get(row)
                .is_some_and(|row| row.sequence.status == status)
        })
    }

    pub fn rewind(&mut self) {
        self.rows.iter_mut().flatten().for_each(|row| row.read = 0);
    }

    /// Passes new entries to the readers, and returns how many steps this run has made.
    pub fn forward_tokens(&mut self) -> usize {
        let rows = self.rows.len();
        let mut steps = 0;
        for (index, row) in self.rows.iter_mut().enumerate() {
            let Some(row) = row else { continue };
            while let entry @ 1.. = self.log[row.read * rows + index].load(Relaxed) {
                self.log[row.read * rows + index].store(0, Relaxed);
                row.read += 1;
                row.take_entry(entry);
            }
            steps = steps.max(row.read);
        }
        steps
    }

    /// Frees the rows whose sequences have ended or been cancelled, and tells their readers.
    pub fn retire(&mut self, cancel_all: bool) -> Vec<(usize, Finish)> {
        let mut ended = Vec::new();
        for (index, place) in self.rows.iter_mut().enumerate() {
            if let Some(row) = place
                && let Some(finish) = row.finish(cancel_all)
            {
                row.sender.finish(finish);
                (*place, self.changed) = (None, true);
                ended.push((index, finish));
            }
        }
        ended
    }

    /// Ends every sequence with `error`.
    pub fn fail(&mut self, error: &Error) {
        self.forward_tokens();
        for row in self.rows.iter_mut().filter_map(Option::take) {
            row.sender.send(Err(Error::other(format!(
                "the decode loop failed: {error}"
            ))));
            row.sender.finish(Finish::Failed);
        }
        self.changed = true;
    }
}
