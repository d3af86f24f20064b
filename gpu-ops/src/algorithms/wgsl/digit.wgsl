// What the kernels of a radix sort share. `sort_count` counts the 8-bit digits in one word of all the
// keys. For each of them, `sort_scatter` then moves the items into its order, and keeps that of equal ones.

fn tiles() -> u32 { return divide_up(len, TILE); }

// `tables` starts with a row of 256 counts for each digit of the word, and then a ticket counter for each.
const TICKETS = 4u * 256;

// A state follows for each tile and digit. Passes take turns on two sets, and each clears the next one's.
fn state_at(turn: u32, tile: u32) -> u32 { return TICKETS + 256 + (turn % 2 * tiles() + tile) * 256 + me; }

// `digit_at` has the word of the key, the shift, and the bits to flip in that word of a positive and
// of a negative key. The flips make the words sort as unsigned integers.

fn flips(top_word: u32) -> u32 { return select(digit_at.z, digit_at.w, FLOAT_KEYS && top_word >= SIGN); }

fn flipped_word(i: u32) -> u32 {
    return u32(source_0[i][digit_at.x % KEY_WORDS]) ^ flips(u32(source_0[i][KEY_WORDS - 1]));
}

fn digit(i: u32) -> u32 { return (flipped_word(i) >> digit_at.y) & 255; }
