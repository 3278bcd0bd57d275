//! The few calls of libpmix that are needed, loaded at run time. The layouts are those of the PMIx standard's ABI.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::library::Wanted;
use crate::channel::failure::Failure;

const SUCCESS: c_int = 0;
const ERR_TIMEOUT: c_int = -24;
const ERR_NOT_FOUND: c_int = -46;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;
const SCOPE_GLOBAL: u8 = 3;
const RANK_WILDCARD: u32 = u32::MAX - 1;

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *mut c_char,
    uint32: u32,
    /// The size and alignment of the largest member.
    whole: [u64; 3],
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

struct Calls {
    initialized: unsafe extern "C" fn() -> c_int,
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Calls {
    fn load(path: &Path) -> Result<Calls, libloading::Error> {
        // SAFETY: libpmix may be loaded at any time; its plugins need its symbols to be global. Each symbol is given
        // the type that pmix.h declares, and stays valid because the library is never unloaded.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Calls {
                initialized: *library.get(b"PMIx_Initialized\0")?,
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
            })
        }
    }

    fn find(library: &Wanted) -> Result<(Calls, PathBuf), Failure> {
        let mut errors = Vec::new();
        for path in library.places() {
            match Calls::load(&path) {
                Ok(calls) => return Ok((calls, path)),
                Err(error) => errors.push(error.to_string()),
            }
        }
        let first = errors.first().map_or("", String::as_str);
        let why = format!("libpmix cannot be loaded ({first}); {}", library.how_to_get_one());
        Err(if library.path.is_some() { Failure::Launcher(why) } else { Failure::NoChannel(why) })
    }

    fn explain(&self, call: &str, status: c_int) -> String {
        // SAFETY: for any status, this returns a static C string.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        format!("{call} failed with {name} ({status})")
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), Failure> {
        if status == SUCCESS { Ok(()) } else { Err(Failure::Launcher(self.explain(call, status))) }
    }
}

/// A successful `PMIx_Init`.
pub(super) struct Client {
    calls: Calls,
    me: Proc,
    shared: bool,
}

impl Client {
    pub(super) fn connect(library: &Wanted) -> Result<Client, Failure> {
        let (calls, path) = Calls::find(library)?;
        let mut me = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: the first may be called at any time; the second fills in `me`, and is given no directives.
        let (shared, status) = unsafe { ((calls.initialized)() != 0, (calls.init)(&mut me, ptr::null_mut(), 0)) };
        if status != SUCCESS {
            let (what, path, remedy) = (calls.explain("PMIx_Init", status), path.display(), library.how_to_get_one());
            let why = format!(
                "{what} in {path}, which must reach the launcher's server and be of a version that it speaks; for another libpmix, {remedy}"
            );
            return Err(Failure::NoChannel(why));
        }
        Ok(Client { calls, me, shared })
    }

    /// Whether something else in this process, such as MPI, was using PMIx first.
    pub(super) fn is_shared(&self) -> bool {
        self.shared
    }

    pub(super) fn publish(&self, key: &CStr, text: &str) -> Result<(), Failure> {
        let text = CString::new(text).unwrap_or_default();
        let mut value = Value { kind: TYPE_STRING, data: Data { whole: [0; 3] } };
        value.data.string = text.as_ptr().cast_mut();
        // SAFETY: the key and the value outlive the call, which only copies them.
        self.calls.check("PMIx_Put", unsafe { (self.calls.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) })?;
        // SAFETY: the client is initialised.
        self.calls.check("PMIx_Commit", unsafe { (self.calls.commit)() })
    }

    /// Waits for every rank, and brings what they have committed.
    pub(super) fn fence(&self) -> Result<(), Failure> {
        const COLLECT_DATA: &[u8] = b"pmix.collect";
        let value = Value { kind: TYPE_BOOL, data: Data { whole: [0; 3] } };
        let mut info = Info { key: [0; 512], flags: 0, value };
        info.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
        info.value.data.flag = true;
        let all = Proc { rank: RANK_WILDCARD, ..self.me };
        // SAFETY: each array has the one element that is stated, and outlives the call.
        self.calls.check("PMIx_Fence", unsafe { (self.calls.fence)(&all, 1, &info, 1) })
    }

    /// May block until rank 0 has committed. `None` if the server gave up waiting.
    pub(super) fn string_of_rank_0(&self, key: &CStr) -> Result<Option<String>, Failure> {
        self.get(0, key, |value| {
            // SAFETY: the kind says which member is set. A string is null or a C string from malloc, and now ours.
            unsafe {
                (value.kind == TYPE_STRING && !value.data.string.is_null()).then(|| {
                    let text = CStr::from_ptr(value.data.string).to_string_lossy().into_owned();
                    libc::free(value.data.string.cast::<c_void>());
                    text
                })
            }
        })
    }

    pub(super) fn job_size(&self) -> Result<u32, Failure> {
        let read = |value: &Value| match value.kind {
            // SAFETY: the kind says which member is set.
            TYPE_UINT32 => Some(unsafe { value.data.uint32 }),
            _ => None,
        };
        let size = self.get(RANK_WILDCARD, c"pmix.job.size", read)?;
        size.ok_or_else(|| Failure::Launcher("the PMIx server does not know the job's size".to_owned()))
    }

    fn get<T>(&self, rank: u32, key: &CStr, read: impl FnOnce(&Value) -> Option<T>) -> Result<Option<T>, Failure> {
        let mut value = ptr::null_mut();
        // SAFETY: the arguments outlive the call, and there are no directives.
        match unsafe { (self.calls.get)(&Proc { rank, ..self.me }, key.as_ptr(), ptr::null(), 0, &mut value) } {
            ERR_NOT_FOUND | ERR_TIMEOUT => return Ok(None),
            status => self.calls.check("PMIx_Get", status)?,
        }
        // SAFETY: after a success, `value` is null or a value from malloc that the caller has to free.
        unsafe {
            let result = value.as_ref().and_then(read);
            libc::free(value.cast::<c_void>());
            Ok(result)
        }
    }

    pub(super) fn finalize(self) {
        // SAFETY: this balances the one `PMIx_Init`, and consumes the client.
        unsafe { (self.calls.finalize)(ptr::null(), 0) };
    }
}
