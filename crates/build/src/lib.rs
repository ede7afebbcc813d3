//! Build-script support for cuda-replay.
