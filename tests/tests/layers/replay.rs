//! Sending a request's body again.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_leeway::retry::{ByFactory, ByRecording, RecordedBody, Replay};
use tower_leeway::{Backoff, BoxError, RetryLayer};
use tower_leeway_tests::millis;
use tower_leeway_tests::upstream::{Upstream, send, status};

fn streamed(pieces: Vec<(u64, Bytes)>) -> impl Body<Data = Bytes, Error = !> {
    StreamBody::new(stream::iter(pieces).then(|(delay, piece)| async move {
        sleep(millis(delay)).await;
        Ok(Frame::data(piece))
    }))
}

/// Sends a body to an upstream that answers 503 and then 200. Gives the bodies that it read.
async fn exchange<B>(body: B, reads_first: bool) -> (u16, Vec<Bytes>)
where
    B: Body<Error: Into<BoxError>>,
{
    let (calls, bodies) = (Arc::new(Mutex::new(0)), Arc::new(Mutex::new(Vec::new())));
    let upstream = service_fn(|request: Request<RecordedBody<B>>| async {
        let is_first = std::mem::replace(&mut *calls.lock(), 1) == 0;
        let reading = request.into_body().collect();
        if is_first && !reads_first {
            tokio::time::timeout(millis(10), reading).await.map(drop).unwrap_err();
        } else {
            let body = reading.await?.to_bytes();
            bodies.lock().push(body);
        }
        let status = if is_first { 503 } else { 200 };
        Ok::<_, BoxError>(Response::builder().status(status).body(String::new())?)
    });
    let layer = RetryLayer::new(Backoff::constant(millis(5))).replay(ByRecording::new(64 << 10));
    let response = layer.layer(upstream).oneshot(Request::post("/").body(body).unwrap()).await;
    (response.unwrap().status().as_u16(), bodies.lock().clone())
}

fn kibibytes(count: usize) -> (Bytes, Vec<(u64, Bytes)>) {
    let whole: Bytes = (0..count << 10).map(|index| (index % 251) as u8).collect();
    (whole.clone(), whole.chunks(1 << 10).map(|piece| (1, whole.slice_ref(piece))).collect())
}

#[tokio::test(start_paused = true)]
async fn a_body_within_the_cap_is_sent_twice_byte_for_byte() {
    let (whole, pieces) = kibibytes(10);
    assert_eq!(exchange(streamed(pieces), true).await, (200, vec![whole.clone(), whole]));
}

#[tokio::test(start_paused = true)]
async fn a_body_past_the_cap_is_sent_whole_once() {
    let (whole, pieces) = kibibytes(1_024);
    assert_eq!(exchange(streamed(pieces), true).await, (503, vec![whole]));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_the_first_attempt_left_unread_is_whole_for_the_second() {
    let pieces = vec![(200, "ab".into()), (0, "cd".into())];
    assert_eq!(exchange(streamed(pieces), false).await, (200, vec!["abcd".into()]));
}

#[tokio::test(start_paused = true)]
async fn a_factory_copies_what_cannot_be_cloned_or_declines_to() {
    struct Unique(bool);
    let factory = ByFactory::new(|request: &Request<Unique>| {
        request.body().0.then(|| Request::new(Unique(true)))
    });
    for (can_copy, calls) in [(true, 3), (false, 1)] {
        let upstream = Upstream::replying([status(503)]);
        let service = RetryLayer::default().replay(factory).layer(upstream.clone());
        send(&service, Request::new(Unique(can_copy))).await.unwrap();
        assert_eq!(upstream.calls(), calls);
    }
}

fn recorded<B: Body>(cap: usize, body: B) -> [RecordedBody<B>; 2] {
    let first = ByRecording::new(cap).prepare(Request::new(body));
    let copy = Replay::<Request<B>>::copy(&ByRecording::new(cap), &first).unwrap();
    [first, copy].map(Request::into_body)
}

fn next<B: Body<Error: Into<BoxError>>>(
    body: &mut RecordedBody<B>,
) -> Option<Result<Frame<Bytes>, BoxError>> {
    body.frame().now_or_never().unwrap()
}

#[test]
fn each_reader_gets_the_trailers_and_knows_what_is_left() {
    let trailers = http::HeaderMap::from_iter([(http::header::ETAG, 7.into())]);
    let frames = [Frame::data(Bytes::from("abc")), Frame::trailers(trailers.clone())];
    let [mut first, mut copy] = recorded(9, StreamBody::new(stream::iter(frames.map(Ok::<_, !>))));
    for (body, ends_with_trailers) in [(&mut first, false), (&mut copy, true)] {
        assert!(!body.is_end_stream());
        assert_eq!(next(body).unwrap().unwrap().into_data().unwrap(), "abc");
        assert!(!body.is_end_stream());
        assert_eq!(next(body).unwrap().unwrap().into_trailers().unwrap(), trailers);
        assert_eq!(body.is_end_stream(), ends_with_trailers);
        assert!(next(body).is_none() && body.is_end_stream());
    }

    let [mut first, copy] = recorded(9, "abc".to_owned());
    next(&mut first);
    assert!(next(&mut first).is_none() && !copy.is_end_stream());
    assert_eq!([first, copy].map(|body| body.size_hint().exact()), [Some(0), Some(3)]);
}

#[test]
fn past_the_cap_nothing_is_kept_and_a_copy_fails_in_place_of_ending_short() {
    let pieces = ["abc", "def"].map(|text| Bytes::from(text.to_owned()));
    let frames = pieces.clone().map(Frame::data).map(Ok::<_, !>);
    let [mut first, mut copy] = recorded(4, StreamBody::new(stream::iter(frames)));
    while next(&mut first).is_some() {}
    assert!(first.is_end_stream() && pieces.iter().all(Bytes::is_unique));
    assert!(!copy.is_end_stream() && next(&mut copy).unwrap().is_err());
}

#[test]
fn a_reader_that_leaves_wakes_the_one_whose_waker_it_replaced() {
    let silent = StreamBody::new(stream::pending::<Result<Frame<Bytes>, !>>());
    let [mut first, mut copy] =
        recorded(9, silent).map(|body| tokio_test::task::spawn(body.collect()));
    assert!(first.poll().is_pending() && copy.poll().is_pending());
    drop(copy);
    assert!(first.is_woken());
}
