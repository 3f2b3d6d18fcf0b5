use http::Request;
use tower::Layer;
use tower_leeway::{
    Call, ConcurrencyLayer, Key, KeyBy, Keys, Line, Model, Quota, RateLimitLayer, Reason, Share,
    Tenant,
};
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send, send_together, status};
use tower_leeway_tests::{assert_times, secs};

fn of(tenant: &str) -> Request<String> {
    get(tenant).with(Tenant::new(tenant))
}

#[tokio::test(start_paused = true)]
async fn a_spent_key_blocks_no_other_and_all_share_the_global_quota() {
    let upstream = Upstream::ok();
    let layer =
        RateLimitLayer::new(Quota::per_second(2)).per_key(KeyBy::TENANT, Quota::per_minute(1));
    send_together(&layer.layer(upstream.clone()), ["a", "a", "b", "c"].map(of)).await;
    assert_eq!(upstream.names(), ["a", "b", "c", "a"]);
    assert_times(&upstream.times(), &[0.0, 0.0, 0.5, 60.0]);
}

#[tokio::test(start_paused = true)]
async fn the_preset_takes_a_quota_for_each_key() {
    let preset = tower_leeway::Leeway::http().learner(None).keys(KeyBy::TENANT);
    let (preset, upstream) = (preset.quota_per_key(Quota::per_minute(1)), Upstream::ok());
    send_together(&preset.build().unwrap().layer(upstream.clone()), ["a", "a", "b"].map(of)).await;
    assert_times(&upstream.times(), &[0.0, 0.0, 60.0]);
}

#[tokio::test(start_paused = true)]
async fn slots_can_be_limited_for_each_key() {
    let upstream = Upstream::replying([status(200).after(secs(1.0))]);
    let service = ConcurrencyLayer::new(3).per_key(KeyBy::TENANT, 2).layer(upstream.clone());
    send_together(&service, ["a", "a", "a", "b", "b"].map(of)).await;
    assert_eq!(upstream.names()[..3], ["a", "a", "b"]);
    assert_times(&upstream.times(), &[0.0, 0.0, 0.0, 1.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn each_part_of_a_request_can_make_the_key() {
    let request = |[host, credential, model, tenant]: [&str; 4]| {
        let request = Request::get(format!("http://{host}/")).header("x-api-key", credential);
        request.body(String::new()).unwrap().with(Model::new(model)).with(Tenant::new(tenant))
    };
    let parts = [KeyBy::HOST, KeyBy::CREDENTIAL, KeyBy::MODEL, KeyBy::TENANT];
    for (keyed, by) in parts.into_iter().enumerate() {
        let layer = RateLimitLayer::keyed(by, Quota::per_hour(1)).line(Line::none());
        let service = layer.layer(Upstream::ok());
        send(&service, request(["a"; 4])).await.unwrap();
        for changed in 0..4 {
            let mut values = ["a"; 4];
            values[changed] = "b";
            assert_eq!(send(&service, request(values)).await.is_ok(), changed == keyed);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_table_is_capped_and_a_spent_key_gains_nothing_by_it() {
    let keys = Keys::by(KeyBy::TENANT).max(1_000);
    let layer = RateLimitLayer::keyed(keys, Quota::per_hour(36_000)).line(Line::none());
    let (gate, spent) = (layer.gate(), Call::default().key(Key::of("K")));
    let all = spent.cost(tower_leeway::Cost::requests(36_000));
    drop(gate.try_acquire(all).unwrap());
    for other in 0..100_000 {
        if other % 500 == 0 {
            tokio::time::advance(secs(0.1)).await;
        }
        drop(gate.try_acquire(Call::default().key(Key::of(other))).unwrap());
        assert!(gate.state().keys <= 1_000);
    }
    assert_eq!(reason(&gate.try_acquire(all)), Some(Reason::RateLimited));
    assert_eq!(layer.handle().quotas(Key::of("K"))[0].remaining, 200);
}

#[tokio::test(start_paused = true)]
async fn a_table_full_of_spent_keys_refuses_new_ones() {
    let layer = RateLimitLayer::keyed(Keys::by(KeyBy::TENANT).max(2), Quota::per_minute(1));
    let service = layer.layer(Upstream::ok());
    let results = send_together(&service, ["a", "b", "c"].map(of)).await;
    assert_eq!(reason(&results[2]), Some(Reason::TooManyKeys));
    tokio::time::sleep(secs(60.0)).await;
    send(&service, of("c")).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_changed_quota_reaches_present_and_future_keys() {
    let layer = RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_minute(1));
    send(&layer.layer(Upstream::ok()), of("old")).await.unwrap();
    layer.handle().set_quota(Share::PerKey, Quota::per_minute(5));
    let left = |name| layer.handle().quotas(Tenant::new(name).key())[0].remaining;
    assert_eq!([left("old"), left("new")], [4, 5]);
}
