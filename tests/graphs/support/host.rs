//! What the kernels compute, on the CPU.

use super::LEN;

fn scramble(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

fn blend(x: &[u32], index: usize, salt: u32) -> u32 {
    let value = index.checked_rem(x.len()).map_or(0, |at| x[at]);
    scramble(
        scramble(value)
            .wrapping_add(salt)
            .wrapping_add(index as u32),
    )
}

/// `LEN` values that differ for each seed.
pub fn seeded(seed: u32) -> Vec<u32> {
    mixed(&[seed], LEN, 0)
}

/// What `mix` writes to `len` elements.
pub fn mixed(x: &[u32], len: usize, salt: u32) -> Vec<u32> {
    (0..len).map(|index| blend(x, index, salt)).collect()
}

pub fn stir(x: &[u32], y: &mut [u32], salt: u32) {
    for (index, value) in y.iter_mut().enumerate() {
        *value = value.wrapping_mul(31).wrapping_add(blend(x, index, salt));
    }
}

/// `seeded(seed)` after `advance` with each salt in turn.
pub fn advanced(seed: u32, salts: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let mut y = seeded(seed);
    salts.into_iter().for_each(|salt| stir(&[], &mut y, salt));
    y
}
