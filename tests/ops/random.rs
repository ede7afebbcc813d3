//! The sampler's random numbers, and the seed and draw count that give any chosen one.

const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// A uniform number is a count of 2^-53, below this.
pub const POINTS: u64 = 1 << 53;

fn round_keys(attempt: u32) -> impl DoubleEndedIterator<Item = [u32; 2]> {
    (0..10).map(move |round| {
        let [a, b] = KEY_STEPS.map(|step| step.wrapping_mul(round));
        [a.wrapping_add(attempt), b]
    })
}

fn halves(x: u64) -> [u32; 2] {
    [x as u32, (x >> 32) as u32]
}

fn joined(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn product(word: u32, multiplier: usize) -> [u32; 2] {
    halves(u64::from(word) * u64::from(MULTIPLIERS[multiplier]))
}

fn philox(counter: [u32; 4], attempt: u32) -> [u32; 4] {
    round_keys(attempt).fold(counter, |c, key| {
        let (a, b) = (product(c[0], 0), product(c[2], 1));
        [b[1] ^ c[1] ^ key[0], b[0], a[1] ^ c[3] ^ key[1], a[0]]
    })
}

pub fn point(seed: u64, draw: u64, attempt: u32) -> u64 {
    let ([a, b], [c, d]) = (halves(seed), halves(draw));
    let [low, high, ..] = philox([a, b, c, d], attempt);
    joined(low, high) >> 11
}

/// The seed and draw count whose first attempt falls on `point`. Philox is a bijection.
pub fn aim_at(point: u64) -> (u64, u64) {
    // An odd number's order modulo 2^32 divides 2^30.
    let inverses = MULTIPLIERS.map(|m| m.wrapping_pow((1 << 30) - 1));
    let [low, high] = halves(point << 11);
    let c = round_keys(0).rfold([low, high, 0, 0], |c, key| {
        let (x, z) = (
            c[3].wrapping_mul(inverses[0]),
            c[1].wrapping_mul(inverses[1]),
        );
        [
            x,
            c[0] ^ product(z, 1)[1] ^ key[0],
            z,
            c[2] ^ product(x, 0)[1] ^ key[1],
        ]
    });
    (joined(c[0], c[1]), joined(c[2], c[3]))
}

#[test]
fn the_generator_gives_philoxs_published_answer() {
    assert_eq!(
        philox([0; 4], 0),
        [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]
    );
}

#[test]
fn aiming_inverts_the_generator() {
    for wanted in [0, 1, 123_456_789_012_345, POINTS - 1] {
        let (seed, draw) = aim_at(wanted);
        assert_eq!(point(seed, draw, 0), wanted);
    }
}
