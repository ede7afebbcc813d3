//! Lock files, and how changes are sorted.

use cuda_abi::diff::{Severity, Usage, diff};
use cuda_abi::headers::{self, Apis};
use cuda_abi::lock;

use crate::{TOOLKIT, folder_of};

pub const LOCK: &str = "cuda-abi-lock 1
release 12090
alias CUsize usize
enum CUmode CU_MODE_FAST 1
enum CUmode CU_MODE_MAX 2
function cuCopy 12000 fn(to: *mut u8, from: *mut u8, size: CUsize) -> c_int
function cuRun 12000 fn(job: *const CUjob) -> c_int
record CUjob +0000 first c_int
record CUjob +0004 second c_int
record CUjob +0008 reserved [c_int; 2]
record CUjob struct size 16 align 4
";

#[test]
fn a_lock_file_holds_all_that_is_compared() {
    let abi = headers::read(&TOOLKIT, Apis::DriverAndRuntime).unwrap();
    let text = lock::write(&abi);
    let read = lock::parse(&text).unwrap();
    assert_eq!(diff(&abi, &read), []);
    assert_eq!(lock::write(&read), text);
    assert!(text.lines().skip(2).is_sorted());
}

#[test]
fn each_change_is_sorted_by_what_it_does_to_old_code() {
    use Severity::{Added, Breaking, Compatible};
    let old = lock::parse(LOCK).unwrap();
    for (from, to, severity, item) in [
        ("alias", "constant CU_NEW 1\nalias", Added, "CU_NEW"),
        ("CU_MODE_MAX 2", "CU_MODE_MAX 3", Compatible, "CU_MODE_MAX"),
        ("reserved [c_int; 2]", "third c_int", Compatible, "CUjob"),
        ("second c_int", "later c_uint", Compatible, "CUjob"),
        ("from: *mut u8", "source: *const u8", Compatible, "cuCopy"),
        ("CU_MODE_FAST 1", "CU_MODE_FAST 0", Breaking, "CU_MODE_FAST"),
        ("CUsize usize", "CUsize u32", Breaking, "CUsize"),
        ("size 16", "size 24", Breaking, "CUjob"),
        ("align 4", "align 8", Breaking, "CUjob"),
        ("second c_int", "second f32", Breaking, "CUjob"),
        (
            "first c_int\nrecord CUjob +0004 second",
            "second c_int\nrecord CUjob +0004 first",
            Breaking,
            "CUjob",
        ),
        (", size: CUsize", "", Breaking, "cuCopy"),
        ("to: *mut u8, from", "from: *mut u8, to", Breaking, "cuCopy"),
        (
            "function cuRun ",
            "name cuRun cuRun_v2\nfunction cuRun_v2 ",
            Breaking,
            "cuRun",
        ),
    ] {
        let worst = diff(&old, &lock::parse(&LOCK.replace(from, to)).unwrap())
            .pop()
            .unwrap();
        assert_eq!((worst.severity, &*worst.item), (severity, item), "{worst}");
    }
}

#[test]
fn usage_reaches_the_types_behind_a_function() {
    let old = lock::parse(LOCK).unwrap();
    let new = lock::parse(&LOCK.replace("size 16", "size 24").replace("usize", "u32")).unwrap();
    let folder = folder_of(&[("lib.rs", "// cuCopy is not called.\nfn f() { cuRun(&job) }")]);
    let usage = Usage::of(&old, &[folder.path()]).unwrap();
    let used = Vec::from_iter(
        diff(&old, &new)
            .into_iter()
            .filter(|change| usage.includes(change))
            .map(|change| change.item),
    );
    assert_eq!(used, ["CUjob"]);
}

#[test]
fn a_damaged_lock_file_is_refused_with_the_cause() {
    for (from, to, phrase) in [
        ("lock 1", "lock 2", "its format is 2"),
        ("cuda-abi", "cargo", "does not start with"),
        ("CU_MODE_FAST 1", "CU_MODE_FAST one", "line 4 is malformed"),
        ("record CUjob struct size 16 align 4\n", "", "size of CUjob"),
        ("CUsize usize", "CUsize *mut CUsize", "contains itself"),
        ("second c_int", "second CUjob", "contains itself"),
        ("usize", &"*mut ".repeat(10_000), "line 3 is over"),
        ("usize", &"&".repeat(4000), "line 3 is"),
    ] {
        let error = format!("{:#}", lock::parse(&LOCK.replace(from, to)).unwrap_err());
        assert!(error.contains(phrase), "{error}");
    }
}
