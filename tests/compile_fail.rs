//! Mistakes that must not compile. After a change of compiler, review and renew the expected
//! messages with `TRYBUILD=overwrite cargo test --test compile_fail`.

#[test]
fn mistakes_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
