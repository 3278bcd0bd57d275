//! What all the pieces of one loan share.

use std::any::Any;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;

/// Keeps the memory's owner in place and untouched, for as long as any piece lives. A borrowed slice has no owner.
///
/// The owner is behind a raw pointer, since moving a `Box` would claim that nothing else points into it.
pub(crate) struct Hold(Option<NonNull<dyn Any + Send>>);

// SAFETY: the owner is `Send`, and is reached only by whoever has the last reference.
unsafe impl Send for Hold {}
// SAFETY: a shared `Hold` gives no access to the owner.
unsafe impl Sync for Hold {}
impl UnwindSafe for Hold {}
impl RefUnwindSafe for Hold {}

impl Hold {
    pub fn borrowed() -> Arc<Hold> {
        Arc::new(Hold(None))
    }

    /// Gives the owner's bytes, as `bytes` finds them once it has its last address. They are valid while the hold lives.
    pub fn new<O: Send + 'static>(owner: O, bytes: impl FnOnce(&mut O) -> NonNull<[u8]>) -> (Arc<Hold>, NonNull<[u8]>) {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        let hold = Arc::new(Hold(Some(owner)));
        // SAFETY: the box is new, and the hold does not touch it until it is dropped or released.
        (hold, bytes(unsafe { owner.as_mut() }))
    }

    /// The owner, if this is the last reference and it is an `O`. The bytes must not be used afterwards.
    pub fn release<O: 'static>(hold: &mut Arc<Hold>) -> Option<O> {
        let slot = &mut Arc::get_mut(hold)?.0;
        // SAFETY: this is the last reference, so no piece is in use. Asking for the type reads only the vtable.
        let owner = slot.take_if(|owner| unsafe { owner.as_ref() }.is::<O>())?;
        // SAFETY: it came from a box of an `O`, and has been taken out of the hold.
        Some(*unsafe { Box::from_raw(owner.cast::<O>().as_ptr()) })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(owner) = self.0 {
            // SAFETY: it came from a box, and no piece is left.
            drop(unsafe { Box::from_raw(owner.as_ptr()) });
        }
    }
}
