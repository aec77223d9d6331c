//! The optimizer of tensmith: saturation, extraction, placement, fusion and memory planning.
