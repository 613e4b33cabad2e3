//! Tells a step's logits from other tensors, by their shapes.

use crate::{BestPaths, Kind, Shape, step_input};

/// The shape of the largest logits of at least `least_bytes`. `head` is the shape of the last layer's weight.
pub fn find_logits(best: &BestPaths, head: [i64; 2], least_bytes: u64) -> Option<Shape> {
    let input = step_input(best).into_iter().next();
    let made = best.tensors().filter(|tensor| tensor.kind < Kind::Input && tensor.bytes >= least_bytes);
    let shapes = made.map(|tensor| &tensor.shape).filter(|shape| are_logits(shape, head, input.as_ref()));
    shapes.max_by_key(|shape| (shape.0.len(), shape.elements())).cloned()
}

fn are_logits(shape: &Shape, [vocabulary, width]: [i64; 2], input: Option<&Shape>) -> bool {
    // The transposed weight ends in the vocabulary too.
    if shape.0.len() < 2 || shape.0.last() != Some(&vocabulary) || shape.0 == [width, vocabulary] {
        return false;
    }
    let Some(&[batch, positions, ref rest @ ..]) = input.map(|input| &input.0[..]) else { return true };
    // So do attention's scores, feature maps and transposed activations, if the input happens to have that size.
    let tokens = batch.saturating_mul(positions);
    let is_ambiguous = [batch, positions, tokens].iter().chain(rest).any(|&size| size == vocabulary);
    // Logits have a row for each example or token. The loss may leave out one position of each sequence.
    !is_ambiguous || [batch, tokens, tokens - batch].contains(&(shape.elements() as i64 / vocabulary))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_that_the_input_shares_with_the_vocabulary_is_not_enough() {
        let cases: [(&[i64], &[i64], bool); 12] = [
            (&[16, 100], &[16, 100, 256], true),
            (&[16, 100], &[16, 100, 30, 256], true),
            (&[16, 100], &[128, 256], false),
            (&[16, 256], &[16, 256, 256], true),
            (&[16, 256], &[16 * 255, 256], true),
            (&[16, 256], &[16, 2, 256, 256], false),
            (&[16, 256], &[32, 256, 256], false),
            (&[4, 64], &[256, 256], true),
            (&[4, 64], &[512, 256], false),
            (&[256, 8], &[512, 256], false),
            (&[8, 3, 256, 256], &[8, 256], true),
            (&[8, 3, 256, 256], &[8, 64, 256, 256], false),
        ];
        for (input, shape, expected) in cases {
            let found = are_logits(&Shape(shape.into()), [256, 128], Some(&Shape(input.into())));
            assert_eq!(found, expected, "{shape:?} from {input:?}");
        }
    }
}
