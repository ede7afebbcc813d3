//! One sequence's tokens, on their way from the thread that runs the loop to their reader.

use crate::{Error, Result};
use std::collections::VecDeque;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// It made a stop token, which is its last.
    Stop,
    /// It reached its `max_tokens`, or the decoder's context.
    Length,
    /// It was cancelled, or its reader or its decoder was dropped.
    Cancelled,
    /// Its logits had no candidate, or the run failed. Its reader gets the error.
    Failed,
}

#[derive(Default)]
struct Mail {
    items: VecDeque<Result<u32>>,
    finish: Option<Finish>,
    cancelled: bool,
    /// How to wake the reader, if it is waiting. Waking a thread takes a system call.
    waker: Option<Waker>,
    blocked: bool,
}

impl Mail {
    fn take(&mut self) -> Poll<Option<Result<u32>>> {
        match self.items.pop_front() {
            None if self.finish.is_none() => Poll::Pending,
            item => Poll::Ready(item),
        }
    }
}

struct Mailbox {
    mail: Mutex<Mail>,
    arrived: Condvar,
    /// Makes the loop hand back.
    stop_loop: Box<dyn Fn() + Send + Sync>,
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Mail> {
        crate::driver::lock(&self.mail)
    }

    fn deliver(&self, change: impl FnOnce(&mut Mail)) {
        let mut mail = self.lock();
        change(&mut mail);
        let (waker, blocked) = (mail.waker.take(), std::mem::take(&mut mail.blocked));
        drop(mail);
        if blocked {
            self.arrived.notify_one();
        }
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// A sequence's tokens as they are made, as a blocking [`Iterator`].
///
/// Tokens wait here until they are read, however long that takes. They arrive only while
/// [`Decoder::run`](super::Decoder::run) is running, so its own thread should use
/// [`arrived`](Self::arrived) until the sequence has ended. Dropping this cancels the sequence.
#[must_use = "dropping this cancels the sequence"]
pub struct Tokens(Arc<Mailbox>);

impl Tokens {
    /// The same tokens, for any async runtime.
    pub fn into_stream(self) -> TokenStream {
        TokenStream(self)
    }

    /// The tokens that can be read without waiting.
    pub fn arrived(&mut self) -> impl Iterator<Item = Result<u32>> {
        std::iter::from_fn(|| self.0.lock().items.pop_front())
    }

    /// Why the sequence ended, once it has. Some of its tokens may still be unread.
    pub fn finish(&self) -> Option<Finish> {
        self.0.lock().finish
    }

    /// Ends the sequence within two steps. The tokens made until then can still be read.
    pub fn cancel(&self) {
        let mut mail = self.0.lock();
        if mail.finish.is_none() {
            mail.cancelled = true;
            (self.0.stop_loop)();
        }
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Iterator for Tokens {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let mut mail = self.0.lock();
        loop {
            if let Poll::Ready(item) = mail.take() {
                return item;
            }
            mail.blocked = true;
            mail = self
                .0
                .arrived
                .wait(mail)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// [`Tokens`] as a [`Stream`](futures_core::Stream). It is a type of its own so that `next` has
/// one meaning.
#[must_use = "dropping this cancels the sequence"]
pub struct TokenStream(Tokens);

impl Deref for TokenStream {
    type Target = Tokens;

    fn deref(&self) -> &Tokens {
        &self.0
    }
}

impl futures_core::Stream for TokenStream {
    type Item = Result<u32>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<u32>>> {
        let Tokens(mailbox) = &self.0;
        let mut mail = mailbox.lock();
        let item = mail.take();
        if item.is_pending() {
            mail.waker = Some(context.waker().clone());
        }
        item
    }
}

/// The decoder's end. Dropping it unfinished cancels the sequence, so no reader waits for ever.
pub(super) struct Sender(Arc<Mailbox>);

pub(super) fn channel(stop_loop: impl Fn() + Send + Sync + 'static) -> (Sender, Tokens) {
    let mailbox = Arc::new(Mailbox {
        mail: Mutex::default(),
        arrived: Condvar::new(),
        stop_loop: Box::new(stop_loop),
    });
    (Sender(mailbox.clone()), Tokens(mailbox))
}

impl Sender {
    pub fn send(&self, item: Result<u32, Error>) {
        self.0.deliver(|mail| mail.items.push_back(item));
    }

    pub fn finish(&self, finish: Finish) {
        self.0
            .deliver(|mail| mail.finish = mail.finish.or(Some(finish)));
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.lock().cancelled
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.finish(Finish::Cancelled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;
    use std::thread;

    fn send_from_another_thread(count: u32) -> Tokens {
        let (sender, tokens) = channel(|| ());
        thread::spawn(move || {
            (0..count).for_each(|token| sender.send(Ok(token)));
            sender.finish(Finish::Length);
        });
        tokens
    }

    #[test]
    fn the_iterator_gets_every_token_in_order() {
        let mut tokens = send_from_another_thread(10_000);
        assert!(tokens.by_ref().map(Result::unwrap).eq(0..10_000));
        assert_eq!(tokens.finish(), Some(Finish::Length));
    }

    #[test]
    fn the_stream_gets_every_token_in_order() {
        let tokens =
            futures_executor::block_on_stream(send_from_another_thread(10_000).into_stream());
        assert!(tokens.map(Result::unwrap).eq(0..10_000));
    }

    #[test]
    fn a_dropped_sender_ends_the_wait() {
        let (sender, mut tokens) = channel(|| ());
        drop(sender);
        assert!(tokens.next().is_none());
        assert_eq!(tokens.finish(), Some(Finish::Cancelled));
    }

    #[test]
    fn a_dropped_reader_stops_the_loop_only_if_its_sequence_is_live() {
        for finished in [false, true] {
            let (stop, stops) = mpsc::channel();
            let (sender, tokens) = channel(move || stop.send(()).unwrap());
            if finished {
                sender.finish(Finish::Stop);
            }
            drop(tokens);
            assert_eq!(sender.is_cancelled(), !finished);
            assert_eq!(stops.try_recv().is_ok(), !finished);
        }
    }
}
