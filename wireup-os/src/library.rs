//! C libraries that are loaded on first use, so that a program starts where they are not installed.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::{mem, ptr};

/// The signals that UCX takes over as it loads. Linked in the ordinary way it would do that before `main`, and the
/// program's own handlers would replace its.
const CONTESTED_SIGNALS: [c_int; 5] = [libc::SIGHUP, libc::SIGILL, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

/// A shared library. It is never unloaded, since it may have threads and handlers of its own.
pub struct Library {
    name: &'static str,
    handle: mem::ManuallyDrop<libloading::Library>,
}

impl Library {
    /// Finds `name` as the loader would have at start-up. The signal handlers that the program has set stay.
    ///
    /// # Safety
    /// The library's initialisers are sound to run at any time.
    pub unsafe fn open(name: &'static str) -> Result<Library, String> {
        // SAFETY: the caller's promise. Zeroes are valid for the structs, and only what was read is written back.
        let opened = unsafe {
            let mut actions = CONTESTED_SIGNALS.map(|signal| (signal, mem::zeroed::<libc::sigaction>()));
            let mut stack: libc::stack_t = mem::zeroed();
            for (signal, action) in &mut actions {
                libc::sigaction(*signal, ptr::null(), action);
            }
            libc::sigaltstack(ptr::null(), &mut stack);
            let opened = libloading::Library::new(name);
            for (signal, action) in actions.iter().filter(|(_, action)| action.sa_sigaction != libc::SIG_DFL) {
                libc::sigaction(*signal, action, ptr::null_mut());
            }
            if stack.ss_flags & libc::SS_DISABLE == 0 {
                libc::sigaltstack(&stack, ptr::null_mut());
            }
            opened
        };
        let handle = opened.map_err(|error| format!("{name} cannot be loaded ({error})"))?;
        Ok(Library { name, handle: mem::ManuallyDrop::new(handle) })
    }

    /// The default version of a function, which is the one that a linker would choose.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller's promise. The pointer outlives the borrow, as the library is never unloaded.
        let found = unsafe { self.handle.get::<F>(name.as_bytes()) };
        found.map(|function| *function).map_err(|_| format!("{} is too old: it lacks {name}", self.name))
    }
}

/// Stands in for an `unsafe extern "C"` block, and adds `load`, which finds all of its functions in the library named.
///
/// Whoever uses it vouches for the signatures, and calls none of the functions until `load` has succeeded. A linker
/// leaves out a library to which nothing refers, so a `-sys` crate's types and constants can still be used.
#[doc(hidden)]
#[macro_export]
macro_rules! load_on_first_use {
    ($library:literal: $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        static FUNCTIONS: std::sync::OnceLock<Result<Functions, String>> = std::sync::OnceLock::new();

        /// Loads the library, or says why it cannot. Only the first call tries.
        pub fn load() -> Result<(), &'static str> {
            // SAFETY: the macro's user vouches for the library and the signatures.
            let loaded = FUNCTIONS.get_or_init(|| unsafe {
                let library = $crate::library::Library::open($library)?;
                Ok(Functions { $($name: library.function(stringify!($name))?,)* })
            });
            loaded.as_ref().map(drop).map_err(String::as_str)
        }

        $(
            #[inline]
            pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                let Some(Ok(functions)) = FUNCTIONS.get() else { unreachable!("{} is not loaded", $library) };
                // SAFETY: the caller keeps the C function's contract.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*
    };
}

#[cfg(test)]
mod tests {
    mod whole {
        crate::load_on_first_use! { "libc.so.6": fn abs(number: i32) -> i32; }
    }

    #[allow(dead_code)]
    mod partial {
        crate::load_on_first_use! { "libc.so.6": fn abs(number: i32) -> i32; fn of_a_later_version(); }
    }

    #[test]
    fn a_library_loads_only_if_it_has_every_function() {
        assert_eq!(partial::load(), Err("libc.so.6 is too old: it lacks of_a_later_version"));
        assert_eq!(whole::load(), Ok(()));
        // SAFETY: it takes only an integer.
        assert_eq!(unsafe { whole::abs(-3) }, 3);
    }
}
