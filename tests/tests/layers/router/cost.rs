use tokio::time::sleep;
use tower_leeway::llm::{Money, Price};
use tower_leeway::router::{Bill, Caps, ModelSpec, RouterBuilder, Tier, Wallet};
use tower_leeway::{Cost, Priority, Reason};
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::{Mark, Reply, Upstream, reason, send, send_together, status};

use super::{a_then_b, channel, chat, over, who};

fn money(text: &str) -> Money {
    text.parse().unwrap()
}

fn total(cap: &str) -> Caps {
    Caps { total: Some(money(cap)), daily: None }
}

fn using(output: u64) -> Reply {
    let usage = format!(r#"{{"usage":{{"input_tokens":1,"output_tokens":{output}}}}}"#);
    status(200).body(usage).after(secs(1.0))
}

/// A token of output costs 0.01, so a `chat` reserves 1.
fn priced() -> ModelSpec {
    ModelSpec::new("m").price(Price::new(Money::ZERO, money("10000")))
}

fn tiered(upstream: &Upstream) -> RouterBuilder<Upstream> {
    let models = [
        ("best", Tier::Premium, "9"),
        ("good", Tier::Balanced, "3"),
        ("dear", Tier::Fast, "2"),
        ("cheap", Tier::Fast, "1"),
    ];
    models.into_iter().fold(over([(channel("a"), upstream)]), |router, (name, tier, price)| {
        router.model(ModelSpec::new(name).tier(tier).price(Price::new(money(price), money(price))))
    })
}

#[tokio::test(start_paused = true)]
async fn auto_takes_the_cheapest_model_whose_tier_suits() {
    let router = tiered(&Upstream::ok()).build().unwrap();
    for (request, expected) in [
        (chat("auto"), "a/cheap"),
        (chat("auto").with(Cost::tokens(600)), "a/good"),
        (chat("auto").with(Cost::tokens(9_000)), "a/best"),
        (chat("auto").with(Tier::Balanced), "a/good"),
        (chat("auto").with(Priority::High), "a/best"),
        (chat("dear").with(Priority::High), "a/dear"),
    ] {
        assert_eq!(who(&send(&router, request).await), expected);
    }
    let own_rule = tiered(&Upstream::ok()).complexity(|_| Tier::Balanced).build().unwrap();
    assert_eq!(who(&send(&own_rule, chat("auto")).await), "a/good");
}

#[tokio::test(start_paused = true)]
async fn auto_avoids_a_slow_model_for_a_while() {
    let upstream = Upstream::replying([status(200).after(secs(5.0)), status(200)]);
    let router = tiered(&upstream).max_latency(secs(2.0)).build().unwrap();
    for (wait, expected) in [(0.0, "a/cheap"), (0.0, "a/dear"), (61.0, "a/cheap")] {
        sleep(secs(wait)).await;
        assert_eq!(who(&send(&router, chat("auto")).await), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_on_record_at_its_channels_exact_price() {
    let usage = r#"{"usage":{"prompt_tokens":30,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":10}}}"#;
    let (a, b) = (Upstream::replying([status(504)]), Upstream::replying([status(200).body(usage)]));
    let own = Price::new(money("0.1"), money("0.7")).cached(money("0.025"));
    let router = over([(channel("a"), &a), (channel("b").priority(1).price("m", own), &b)]);
    let (router, bill) = (router.model(priced()).build().unwrap(), Bill::default());
    send(&router, chat("m").with(tower_leeway::Repeat::Safe).with(bill.clone())).await.unwrap();
    let costs: Vec<_> = bill.attempts().iter().map(|it| it.cost.unwrap().to_string()).collect();
    assert_eq!(costs, ["1", "0.00000715"]);
    assert_eq!((router.spent(), bill.totals().usage.input), (money("1.00000715"), 30));
}

#[tokio::test(start_paused = true)]
async fn parallel_calls_cannot_overshoot_a_cap_and_use_nearly_all_of_it() {
    for (output, passed) in [(100, 10), (10, 91)] {
        for is_tenants in [false, true] {
            let upstream = Upstream::replying([using(output)]);
            let (run, tenant) = if is_tenants {
                (Caps::default(), total("10"))
            } else {
                (total("10"), Caps::default())
            };
            let router = a_then_b(&upstream, &upstream).model(priced()).caps(run).build().unwrap();
            let wallet = Wallet::new(tenant);
            let results =
                send_together(&router, (0..200).map(|_| chat("m").with(wallet.clone()))).await;
            let refused = results.iter().filter(|it| reason(it) == Some(Reason::SpendCap)).count();
            assert_eq!((upstream.calls(), refused), (passed, 200 - passed));
            assert!(router.spent() <= money("10") && wallet.spent() == router.spent());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_channel_at_its_cap_is_left_for_another() {
    let (a, b) = (Upstream::replying([using(100)]), Upstream::replying([using(100)]));
    let router = over([(channel("a").caps(total("3")), &a), (channel("b").priority(1), &b)]);
    let results =
        send_together(&router.model(priced()).build().unwrap(), (0..9).map(|_| chat("m"))).await;
    assert_eq!((results.iter().flatten().count(), a.calls(), b.calls()), (9, 3, 6));
}

#[tokio::test(start_paused = true)]
async fn a_daily_cap_says_when_the_day_ends_and_then_starts_over() {
    let upstream = Upstream::replying([status(200)]);
    let caps = Caps { total: None, daily: Some(money("1")) };
    let router = over([(channel("a"), &upstream)]).model(priced()).caps(caps).build().unwrap();
    send(&router, chat("m")).await.unwrap();
    sleep(send(&router, chat("m")).await.unwrap_err().refusal().unwrap().wait.unwrap()).await;
    send(&router, chat("m")).await.unwrap();
    assert_eq!(reason(&send(&router, chat("no price")).await), Some(Reason::Unpriced));
}

#[tokio::test(start_paused = true)]
async fn a_channel_whose_cap_is_all_reserved_is_not_waited_for_while_another_is_free() {
    let (a, b) = (Upstream::replying([using(1)]), Upstream::replying([using(1)]));
    let router = over([(channel("a").caps(total("1.5")), &a), (channel("b").priority(1), &b)]);
    send_together(&router.model(priced()).build().unwrap(), (0..4).map(|_| chat("m"))).await;
    assert_eq!((a.times(), b.times()), (vec![0.0], vec![0.0; 3]));
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_a_cap_do_so_in_a_bounded_line_with_priorities() {
    let upstream = Upstream::replying([using(1)]);
    let router = over([(channel("a"), &upstream)]).model(priced()).caps(total("1.5"));
    let priorities = [[Priority::Low; 6].as_slice(), &[Priority::High]].concat();
    let calls = priorities.into_iter().map(|priority| chat("m").with(priority));
    let results = send_together(&router.max_waiting(3).build().unwrap(), calls).await;
    assert_eq!(
        results.iter().filter_map(reason).collect::<Vec<_>>(),
        [Reason::Evicted, Reason::LineFull]
    );
    assert_eq!(upstream.requests()[2].extensions.get(), Some(&Priority::High));
}

#[tokio::test(start_paused = true)]
async fn a_spent_cap_swaps_no_model_and_stops_no_free_call() {
    let free = ModelSpec::new("free").price(Price::new(Money::ZERO, Money::ZERO));
    let router =
        over([(channel("a"), &Upstream::ok())]).model(priced().cheaper("free")).model(free);
    let router = router.caps(total("0")).build().unwrap();
    assert_eq!(reason(&send(&router, chat("m")).await), Some(Reason::SpendCap));
    let count = tower_leeway_tests::upstream::post("v1/messages/count_tokens", r#"{"model":"m"}"#);
    assert_eq!(send(&router, count).await.unwrap().status(), 200);
}
