//! From CUDA source to launchers, through the real nvcc.

use super::*;
use tempfile::TempDir;

const PRELUDE: &str =
    "#include <cuda_replay.cuh>\n#include <stdint.h>\nusing namespace cuda_replay;\n";

struct Project {
    folder: TempDir,
    kernels: Kernels,
}

impl Project {
    fn new(source: &str) -> Self {
        let folder = tempfile::Builder::new()
            .prefix("with space")
            .tempdir()
            .unwrap();
        let mut kernels = Kernels::new();
        kernels.include(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../kernels/include"
        ));
        let project = Self { folder, kernels };
        project.write("a.cu", &format!("{PRELUDE}{source}"));
        project
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn build(&self, architectures: Option<&str>) -> Result<Built, KernelError> {
        let nvcc = architectures.map(|list| self.kernels.nvcc(Some(list)).unwrap());
        let folder = self.folder.path();
        self.kernels
            .build(nvcc.as_ref(), &folder.join("a.cu"), "a", folder)
    }
}

fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

fn qualifies(built: &Built, kernel: &str) -> bool {
    built
        .launchers
        .contains(&format!("({kernel:?}, 4)?.assume_waits()"))
}

const TYPES: &str = r#"
#include <cuda_bf16.h>
namespace config { constexpr int LANES = 1 << 2, NONE = -1; constexpr uint64_t WIDE = 0xFFFF'FFFF'FFull; }
enum class Mode : uint8_t { A, B };
typedef struct { float x, y; } Point;
struct alignas(16) Row {
    static constexpr int IGNORED = 3;
    Point points[config::LANES / 2];
    unsigned long long seed = 0;
    const float* table;
    __device__ float first() const { return points[0].x; }
};
using Logit = __nv_bfloat16;
typedef float* Scratch;
#define STAMP(name, T) extern "C" __global__ void __launch_bounds__(64) name(In<T> in, const Out<Row> config) {}
STAMP(stamped, Logit)
extern "C" {
__global__ void mixed(const float4* __restrict__ a, const Scratch b, const void* c, Const<int64_t>,
                      bool flag, Mode mode, size_t n, const __grid_constant__ Row row) {}
}
"#;

#[test]
fn signatures_become_rust_types_with_or_without_a_toolkit() {
    for architectures in [Some("90"), None] {
        assert_has(
            &Project::new(TYPES).build(architectures).unwrap().launchers,
            &[
                "pub const LANES: i32 = 4;",
                "pub const NONE: i32 = -1;",
                "pub const WIDE: u64 = 1099511627775;",
                "pub points: [Point; 2],",
                "pub seed: u64,",
                "pub table: u64,",
                "in_: impl Into<::cuda_replay::View<'a, ::cuda_replay::bf16>>,",
                "config_: impl Into<::cuda_replay::ViewMut<'a, Row>>,",
                "a: impl Into<::cuda_replay::View<'a, [f32; 4]>>,",
                "b: impl Into<::cuda_replay::ViewMut<'a, f32>>,",
                "c: impl Into<::cuda_replay::View<'a, u8>>,",
                "constant(Into::<::cuda_replay::View<'a, i64>>::into(argument_3))",
                "flag: bool,\n        mode: u8,\n        n: usize,\n        row: Row,",
            ],
        );
    }
}

#[test]
fn what_has_no_rust_form_is_refused_by_name() {
    for (definitions, parameter, message) in [
        ("struct S { char a; int b; };", "S s", "padding before `b`"),
        (
            "struct S { double a; int b; };",
            "In<S> s",
            "4 bytes of padding at the end",
        ),
        ("struct S { int a : 3; };", "S s", "not a plain field"),
        (
            "struct S { union { int a; float b; }; int c; };",
            "In<S> s",
            "not a plain field",
        ),
        (
            "struct B { int a; }; struct S : B { int b; };",
            "In<S> s",
            "base class",
        ),
        ("struct S { In<float> x; };", "S s", "parameter of its own"),
        (
            "template <int N> struct S { int a[N]; };",
            "S<2> s",
            "no Rust form",
        ),
        (
            "namespace a { struct S { int x; }; } struct S { float x; };",
            "S s",
            "more than one namespace",
        ),
    ] {
        let source = format!("{definitions}\nextern \"C\" __global__ void k({parameter}) {{}}");
        let error = Project::new(&source).build(None).err().expect(definitions);
        assert_has(
            &error.to_string(),
            &["a.cu: kernel `k`: parameter `", message],
        );
    }
}

#[test]
fn a_mangled_kernel_and_a_syntax_error_are_explained() {
    for (source, message) in [
        ("__global__ void k(int) {}", "extern \"C\""),
        ("int x = ;", "a.cu(4)"),
    ] {
        assert_has(
            &Project::new(source)
                .build(Some("90"))
                .err()
                .unwrap()
                .to_string(),
            &[message],
        );
    }
}

const WAITS: &str = r#"
#define KERNEL(name) extern "C" __global__ void name(In<float> x, Const<float> w, Out<float> y, int n)
__device__ __noinline__ Ready wait_inside() { return wait(); }
__device__ __noinline__ void leave_if(bool done) { if (done) asm volatile("exit;"); }
KERNEL(plain) { float a = __ldg(w.data()); Ready r = wait(); if (n) y.data(r)[n] = a * *x.data(r); }
KERNEL(both_arms) { if (n) { *y.data(wait()) = 1; } else { __nanosleep(9); y.data(wait())[5] = 2; } }
KERNEL(in_callee) { *y.data(wait_inside()) = 1; }
KERNEL(traps) { if (n < 0) __trap(); *y.data(wait()) = 1; }
KERNEL(never) {}
KERNEL(early_return) { if (threadIdx.x >= n) return; *y.data(wait()) = 1; }
KERNEL(in_loop) { for (int i = 0; i < n; ++i) y.data(wait())[i] = 1; }
KERNEL(callee_exits) { leave_if(n); *y.data(wait()) = 1; }
KERNEL(non_coherent) { Ready r = wait(); *y.data(r) = __ldg(x.data(r) + n); }
KERNEL(forged) { float a = **reinterpret_cast<const float* const*>(&x); *y.data(wait()) = a; }
extern "C" __global__ void raw(float* y) { wait(); *y = 1; }
"#;

#[test]
fn only_kernels_that_always_wait_get_programmatic_edges() {
    let built = Project::new(WAITS).build(Some("80,90")).unwrap();
    let warnings = built.directives.join("\n");
    for kernel in ["plain", "both_arms", "in_callee", "traps"] {
        assert!(qualifies(&built, kernel), "{kernel}: {warnings}");
    }
    assert_eq!(built.launchers.matches("assume_waits").count(), 4);
    assert_has(
        &warnings,
        &[
            "`early_return` gets no programmatic edges: it can finish without",
            "`in_loop` gets no programmatic edges: it can finish without",
            "`callee_exits` gets no programmatic edges: it can finish without",
            "`non_coherent` gets no programmatic edges: it reads `x` through __ldg",
            "`forged` gets no programmatic edges: it touches `x` before",
        ],
    );
    assert_eq!(warnings.matches("no programmatic edges").count(), 5);
}

#[test]
fn a_wait_that_is_compiled_out_gets_ordinary_edges() {
    assert!(!qualifies(
        &Project::new(WAITS).build(Some("80")).unwrap(),
        "plain"
    ));
}

#[test]
fn a_file_is_compiled_again_only_when_an_input_changes() {
    let project = Project::new("#include \"n.cuh\"\n");
    let compiled_at = || {
        let built = project.build(Some("90")).unwrap();
        let image = fs::metadata(project.folder.path().join("a/image.fatbin")).unwrap();
        (image.modified().unwrap(), built.launchers)
    };
    project.write("n.cuh", "constexpr int N = 1;");
    let first = compiled_at();
    assert_eq!(compiled_at(), first);
    project.write("n.cuh", "constexpr int N = 22;");
    assert_has(&compiled_at().1, &["N: i32 = 22"]);
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let project = Project::new("");
    let source = format!("\u{feff}{PRELUDE}// caf\u{e9}\n{TYPES}").replace('\n', "\r\n");
    project.write("a.cu", &source);
    for architectures in [Some("90"), None] {
        assert_has(
            &project.build(architectures).unwrap().launchers,
            &["fn stamped", "fn mixed"],
        );
    }
}
