//! A module that is loaded at run time.

/// The C++ symbol of `void copy_words(const int* from, int* to, int len)`.
pub const MANGLED: &str = "_Z10copy_wordsPKiPii";

/// `copy_words` under the symbol `name`, for one block. It is built for sm_80, where a wait
/// compiles to nothing.
pub fn copy_words(name: &str) -> String {
    format!(
        "
.version 7.0
.target sm_80
.address_size 64

.visible .entry {name}(.param .u64 from, .param .u64 to, .param .u32 len)
{{
    .reg .pred %outside;
    .reg .u32 %index, %len, %word;
    .reg .u64 %from, %to;

    mov.u32 %index, %tid.x;
    ld.param.u32 %len, [len];
    setp.ge.u32 %outside, %index, %len;
    @%outside ret;
    ld.param.u64 %from, [from];
    ld.param.u64 %to, [to];
    mad.wide.u32 %from, %index, 4, %from;
    mad.wide.u32 %to, %index, 4, %to;
    ld.u32 %word, [%from];
    st.u32 [%to], %word;
    ret;
}}
"
    )
}
