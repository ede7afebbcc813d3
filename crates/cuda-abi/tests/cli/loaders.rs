//! `check` on function pointers that are filled at run time.

use crate::{assert_clean, assert_fault, assert_unresolved};

const ALLOC: &str = r#"type Alloc = unsafe extern "C" fn(*mut u64, usize) -> u32;"#;

#[test]
fn a_pointer_is_checked_against_the_symbol_that_fills_it() {
    for loader in [
        r#"fn f() { let a = lib.get::<Alloc>(b"SYMBOL\0").expect("cuMemAlloc"); }"#,
        r#"fn f() { let a: Symbol<Alloc> = unsafe { lib.get(b"SYMBOL")? }; }"#,
        r#"fn f() { let a = transmute::<*mut u8, Alloc>(dlsym(h, c"SYMBOL".as_ptr())); }"#,
        r#"fn f() { let p = dlsym(h, "SYMBOL\0".as_ptr()); if p.is_null() { return } let a: Alloc = transmute(p); }"#,
        r#"const NAME: &[u8] = b"SYMBOL"; fn f() -> Option<Alloc> { lib.get(NAME).ok().map(|a| *a) }"#,
        r#"static A: Lazy<Alloc> = Lazy::new(|| load("SYMBOL"));"#,
        r#"struct Api { cuMemAlloc: Alloc } impl Api { fn new() -> Self { Self { cuMemAlloc: *lib.get(b"SYMBOL")? } } }"#,
        r#"struct Api { alloc: Result<Alloc, Error> } fn f() { let alloc = lib.get(b"SYMBOL"); Api { alloc }; }"#,
        r#"struct Api { alloc: Alloc } fn f() { Api { alloc: load!(lib, "SYMBOL") }; }"#,
        r#"fn f() { let a = load!(lib, "SYMBOL", Alloc); }"#,
        r#"table! { fn alloc as "SYMBOL": Alloc; }"#,
        r#"#[derive(WrapperApi)] struct Api { SYMBOL: Alloc }"#,
    ] {
        let loading = |symbol| format!("{ALLOC} {}", loader.replace("SYMBOL", symbol));
        assert_clean(&loading("cuMemAlloc_v2"));
        assert_fault(&loading("cuMemAlloc"), "cuMemAlloc", "load `cuMemAlloc_v2`");
    }
}

#[test]
fn get_proc_address_is_judged_at_the_version_that_it_asks_for() {
    let source = r#"
        type AddNode = unsafe extern "C" fn(*mut *mut u8, *mut u8, *const *mut u8, usize, *mut u8) -> u32;
        fn f() {
            let mut p = null_mut();
            cuGetProcAddress_v2(c"cuGraphAddNode".as_ptr(), &mut p, VERSION, 0, null_mut());
            let add: AddNode = transmute(p);
        }"#;
    assert_clean(&source.replace("VERSION", "12020"));
    assert_fault(
        &source.replace("VERSION", "12040"),
        "cuGraphAddNode_v2",
        "ask for version 12020",
    );
}

#[test]
fn a_table_that_no_string_fills_is_checked_by_its_names() {
    for table in [
        r#"struct Api { cu_init: Option<extern "C" fn(FLAGS) -> u32> }"#,
        r#"type PFN_cuInit = unsafe extern "system" fn(FLAGS) -> u32;"#,
        r#"type CuInitFn = unsafe extern "C" fn(FLAGS) -> u32;"#,
        "dynamic! { pub fn cuInit(flags: FLAGS) -> u32; }",
        "dynamic! { cuInit: fn(FLAGS) -> u32, }",
    ] {
        assert_clean(&table.replace("FLAGS", "u32"));
        assert_fault(&table.replace("FLAGS", "u64"), "cuInit", "`c_uint`");
    }
}

#[test]
fn a_pointer_without_extern_is_a_fault() {
    let source = r#"fn f() { lib.get::<fn(u32) -> u32>(b"cuInit"); }"#;
    assert_fault(source, "cuInit", "Rust's calling convention");
}

#[test]
fn a_symbol_or_a_version_that_cannot_be_seen_is_listed() {
    assert_unresolved(
        r#"fn f() { table.push(dlsym(h, c"cuInit")); }"#,
        "cuInit",
        "no function-pointer type",
    );
    let table = format!("{ALLOC} struct Api {{ cuMemAlloc: Alloc }}");
    assert_unresolved(&table, "cuMemAlloc", "fits `cuMemAlloc_v2`");
}
