//! Text generation on the public API of tensmith.
