//! Accepts connections, and drains them at the end.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, interval_at, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use crate::connection::{Activity, Turn};
use crate::gateway::Shared;
use crate::intake::{LARGEST_HEAD, check_head};
use crate::problem::Shape;
use crate::{Gateway, pages, proxy};

/// A connection that keeps us waiting is closed after between one and two of these.
const PATIENCE: Duration = Duration::from_secs(20);
const MOST_STREAMS: u32 = 1_000;
const TOO_MANY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

impl Gateway {
    /// Serves HTTP/1.1 and HTTP/2 until `stop` is ready, and then drains.
    ///
    /// Calls still waiting halfway through the grace period are refused, so that they can go
    /// elsewhere. Those still running at its end are cut off.
    pub async fn serve(self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let working = self.0.clone().work(self.0.stopping.cancelled());
        tokio::join!(self.accept(listener, stop), working);
        self.0.finish().await;
    }

    async fn accept(&self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let (shared, connections, cut) = (&self.0, TaskTracker::new(), CancellationToken::new());
        let (pages, mut stop) = (pages::router(shared.clone()), pin!(stop));
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut stop => break,
            };
            match accepted {
                Ok((stream, _)) if connections.len() >= shared.max_connections => turn_away(stream),
                Ok((stream, _)) => {
                    let served = serve_connection(shared.clone(), pages.clone(), stream);
                    connections.spawn(cut.clone().run_until_cancelled_owned(served));
                }
                Err(error) => {
                    tracing::warn!(target: "leeway", %error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }

        drop(listener);
        connections.close();
        shared.stopping.cancel();
        let _ = timeout(shared.grace / 2, connections.wait()).await;
        shared.router.close();
        let _ = timeout(shared.grace / 2, connections.wait()).await;
        cut.cancel();
        connections.wait().await;
    }
}

fn turn_away(stream: TcpStream) {
    // If this fails, closing says as much.
    let _ = stream.into_std().and_then(|mut stream| std::io::Write::write(&mut stream, TOO_MANY));
}

async fn serve_connection(shared: Arc<Shared>, pages: axum::Router, stream: TcpStream) {
    // Failing to set it costs only speed.
    let _ = stream.set_nodelay(true);
    let activity = Arc::<Activity>::default();
    let service = service_fn(|request: Request<Incoming>| {
        let (turn, shared) = (Turn::new(activity.clone()), shared.clone());
        let pages = pages::owns(&shared, request.uri().path()).then(|| pages.clone());
        Box::pin(async move {
            let response = match (check_head(&request), pages) {
                (Err(problem), _) => problem.respond(Shape::of(&request)),
                (Ok(()), Some(pages)) => Box::pin(pages.oneshot(request)).await?,
                (Ok(()), None) => proxy::forward(shared, request).await,
            };
            Ok::<_, !>(response.map(|body| turn.watch(body)))
        })
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(LARGEST_HEAD);
    builder.http2().max_header_list_size(LARGEST_HEAD as u32).max_concurrent_streams(MOST_STREAMS);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));

    let (mut checks, mut is_closing) = (interval_at(Instant::now() + PATIENCE, PATIENCE), false);
    let mut stopping = pin!(shared.stopping.cancelled());
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = checks.tick() => if activity.is_stalled() { return },
            () = &mut stopping, if !is_closing => {
                is_closing = true;
                connection.as_mut().graceful_shutdown();
            }
        }
    }
}
