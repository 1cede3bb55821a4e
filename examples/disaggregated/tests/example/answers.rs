//! The answer is the same wherever its cache was computed, and depends on that cache.

use crate::command::{SINGLE, answer};
use crate::reference;

#[test]
fn a_single_process_agrees_with_candles_own_llama() {
    assert_eq!(SINGLE.tokens, reference::greedy_tokens(&SINGLE.model_folder, &SINGLE.prompt, 32));
}

#[test]
fn three_processes_give_the_tokens_of_one() {
    let split = answer(&[]);
    // Decode computes whatever fails to arrive, so equal tokens alone would prove no transfer.
    assert_eq!(split.delivered_tokens, SINGLE.prompt.len());
    assert_eq!(split.delivered_first_token, Some(SINGLE.tokens[0]));
    assert_eq!(split.tokens.len(), 32);
    assert_eq!(split.tokens, SINGLE.tokens);

    let length = split.prompt.len();
    let ends_inside_a_later_block = |block| length > 2 * block && !length.is_multiple_of(block);
    assert!([16, 24].into_iter().all(ends_inside_a_later_block), "{length} tokens test too little");
}

#[test]
fn decode_computes_the_blocks_that_prefill_left_out() {
    let partial = answer(&["--prefill-blocks", "2"]);
    // Two blocks of 16 fill one block of 24.
    assert_eq!((partial.delivered_tokens, partial.delivered_first_token), (24, None));
    assert_eq!(partial.tokens, SINGLE.tokens);
}

#[test]
fn a_zeroed_cache_gives_other_tokens() {
    let zeroed = answer(&["--zero-cache"]);
    assert_eq!(zeroed.delivered_tokens, SINGLE.prompt.len());
    // Prefill chose the first token, before the cache was wiped.
    assert_eq!(zeroed.tokens[0], SINGLE.tokens[0]);
    assert_ne!(zeroed.tokens, SINGLE.tokens);
}
