//! How much work the engine's thread takes on before it lets the sessions run.
//!
//! A thousand sessions do not fit in a core's cache. In short batches, a session's steps run while
//! its memory is still there. In long ones, every step has to load that memory again.

use std::future::poll_fn;
use std::task::Poll;

/// Commands that are carried out in a row.
pub(crate) const COMMANDS: usize = 32;
/// Messages of one peer that are passed on in a row.
pub(crate) const MESSAGES: usize = 16;

/// Goes to the back of the thread's queue of tasks.
pub(crate) async fn let_actors_run() {
    let mut queued = false;
    poll_fn(|context| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
