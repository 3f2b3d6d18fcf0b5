use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::Provider;

impl Provider {
    /// Serves HTTP/1.1 on `listener` until this future is dropped, which closes its connections.
    pub async fn serve(self, listener: TcpListener) -> ! {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            let Ok((stream, _)) = listener.accept().await else {
                // Out of file descriptors, most likely, and some will come free.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            // Failing to set it costs only speed.
            let _ = stream.set_nodelay(true);
            let service = TowerToHyperService::new(self.clone());
            // Closing idle connections would race with a client that is about to reuse one.
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(600));
            connections.spawn(server.serve_connection(TokioIo::new(stream), service));
        }
    }
}
