//! Model folders on any machine; logits, text and the command on a GPU.
//!
//! The GPU tests run the default model, or the copy of it that `GENERATE_MODEL` names.

mod chat;
mod command;
mod folders;
mod rig;
mod text;
mod transformers;
