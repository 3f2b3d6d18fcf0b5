//! Each adapter, over real sockets.

mod grpc;
mod http_clients;
mod server;
