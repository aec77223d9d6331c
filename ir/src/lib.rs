//! The tensor IR of tensmith: types, graphs, the text form and the reference interpreter.
