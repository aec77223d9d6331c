//! What `test-backend-ops` does not try: caching, weights, recycled memory, and what is declined.

mod claims;
mod graphs;
mod loading;
mod mock;
