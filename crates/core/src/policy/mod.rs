pub mod activations;
pub mod batch_search;
