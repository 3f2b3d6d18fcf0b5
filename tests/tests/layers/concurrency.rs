use futures_util::future::join_all;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_leeway::{ConcurrencyLayer, Key, Share};
use tower_leeway_tests::upstream::{Upstream, get, io_error, send, send_together, status};
use tower_leeway_tests::{assert_times, secs};

fn in_use(layer: &ConcurrencyLayer) -> usize {
    layer.handle().slots(Key::NONE)[0].in_use
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_held_until_the_body_ends() {
    let upstream = Upstream::replying([status(200).frame(secs(5.0), "end")]);
    send_together(&ConcurrencyLayer::new(2).layer(upstream.clone()), (0..6).map(|_| get("a")))
        .await;
    assert_eq!(upstream.most_open(), 2);
    assert_times(&[upstream.elapsed()], &[15.0]);
}

#[tokio::test(start_paused = true)]
async fn a_slot_comes_back_however_the_call_ends() {
    let layer = ConcurrencyLayer::new(1);
    let call = |reply| layer.layer(Upstream::replying([reply])).oneshot(get("a"));

    for reply in [status(200).body("all"), status(200).body("part").breaking()] {
        let mut body = call(reply).await.unwrap().into_body();
        assert_eq!(in_use(&layer), 1);
        while let Some(Ok(_)) = body.frame().await {}
        assert_eq!(in_use(&layer), 0, "the body has ended, though it is not dropped");
    }
    drop(call(status(200).body("unread")).await.unwrap());
    call(io_error(std::io::ErrorKind::BrokenPipe)).await.unwrap_err();
    tokio::time::timeout(secs(1.0), call(status(200).after(secs(9.0)))).await.unwrap_err();
    assert_eq!(in_use(&layer), 0);
}

#[tokio::test(start_paused = true)]
async fn one_layer_is_one_limit_for_every_service_that_it_wraps() {
    let (layer, upstream) =
        (ConcurrencyLayer::new(3), Upstream::replying([status(200).after(secs(1.0))]));
    let services: Vec<_> = (0..4).map(|_| layer.layer(upstream.clone())).collect();
    join_all(services.iter().map(|service| send_together(service, (0..10).map(|_| get("a")))))
        .await;
    assert_eq!((upstream.calls(), upstream.most_open()), (40, 3));
}

#[tokio::test(start_paused = true)]
async fn readied_clones_hold_no_slot() {
    let upstream = Upstream::ok();
    let service = ConcurrencyLayer::new(2).layer(upstream.clone());
    let mut idle = vec![service.clone(); 5];
    for clone in &mut idle {
        ServiceExt::<http::Request<String>>::ready(clone).await.unwrap();
    }
    send(&service, get("a")).await.unwrap();
    assert_times(&upstream.times(), &[0.0]);
}

#[tokio::test(start_paused = true)]
async fn a_changed_limit_applies_to_those_already_waiting() {
    let (layer, upstream) =
        (ConcurrencyLayer::new(0), Upstream::replying([status(200).after(secs(10.0))]));
    let service = layer.layer(upstream.clone());
    let change = async {
        for limit in [3, 1] {
            sleep(secs(1.0)).await;
            layer.handle().set_limit(Share::Global, limit);
        }
    };
    tokio::join!(send_together(&service, (0..5).map(|_| get("a"))), change);
    assert_times(&upstream.times(), &[1.0, 1.0, 1.0, 11.0, 21.0]);
}
