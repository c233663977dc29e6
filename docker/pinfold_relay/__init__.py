"""The container's first process. `src/backend/docker/relay.rs` is the other side."""
