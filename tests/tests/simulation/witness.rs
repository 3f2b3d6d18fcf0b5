//! An upstream that misbehaves at random, and checks each call that reaches it by its own count.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Request;
use http::request::Parts;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;
use tower::Service;
use tower_leeway::{Deadline, Repeat};
use tower_leeway_tests::millis;
use tower_leeway_tests::upstream::{Reply, Upstream, io_error, status};

pub const PERIOD: Duration = Duration::from_secs(1);
pub const MOST_TOKENS: u64 = 100;

#[derive(Clone, Copy)]
pub struct Limits {
    pub slots: usize,
    pub requests: u64,
    pub tokens: u64,
}

/// What a caller has been promised. It travels on the request.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub id: usize,
    pub tokens: u64,
    pub repeat: Repeat,
    pub deadline: Option<Deadline>,
}

#[derive(Clone, Copy)]
pub enum Weather {
    Fair,
    Changeable,
    Outage,
    Throttling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Whole,
    Cut,
    Broken,
    Stalled,
    Status(u16),
    Refused,
    Reset,
    Silent,
}

struct Sent {
    terms: Terms,
    at: Instant,
    latency: Duration,
    fate: Fate,
}

impl Sent {
    /// The least that it can count for by now. A whole answer reports half of the estimate.
    fn least_tokens(&self) -> u64 {
        let may_be_settled = self.fate == Fate::Whole && self.at.elapsed() >= self.latency;
        self.terms.tokens / if may_be_settled { 2 } else { 1 }
    }

    fn may_be_repeated(&self) -> bool {
        match (self.fate, self.terms.repeat) {
            (Fate::Status(429 | 503) | Fate::Refused, _)
            | (Fate::Status(500), Repeat::Stateless) => true,
            // A hedge goes before the answer has come, and may itself be tried again.
            (_, Repeat::Safe) if self.at.elapsed() <= self.latency => true,
            (Fate::Status(500 | 504) | Fate::Reset | Fate::Silent, Repeat::Safe) => true,
            _ => false,
        }
    }
}

struct Record {
    rng: SmallRng,
    limits: Limits,
    attempts: u32,
    learns: bool,
    weather: Weather,
    sent: Vec<Sent>,
    cancelled: Vec<usize>,
}

impl Record {
    fn in_window(&self) -> impl Iterator<Item = &Sent> {
        self.sent.iter().rev().take_while(|sent| sent.at.elapsed() < PERIOD)
    }

    fn check(&self, terms: Terms) {
        assert!((self.in_window().count() as u64) < self.limits.requests, "too many requests");
        let tokens = self.in_window().map(Sent::least_tokens).sum::<u64>() + terms.tokens;
        assert!(tokens <= self.limits.tokens, "too many tokens");
        assert!(terms.deadline.is_none_or(|it| Instant::now() <= it.0), "sent after its deadline");
        assert!(!self.cancelled.contains(&terms.id), "sent after it was cancelled");

        let mut halves = 0;
        for earlier in self.sent.iter().filter(|sent| sent.terms.id == terms.id) {
            assert!(earlier.may_be_repeated(), "{terms:?} was repeated after {:?}", earlier.fate);
            halves += if self.learns && earlier.fate == Fate::Status(429) { 1 } else { 2 };
        }
        assert!(halves < 2 * self.attempts, "too many attempts");
    }

    fn answer(&mut self, request: &Parts) -> Reply {
        use Fate::{Broken, Cut, Refused, Reset, Silent, Stalled, Status, Whole};
        let terms = *request.extensions.get::<Terms>().unwrap();
        self.check(terms);
        let fates: &[_] = match self.weather {
            Weather::Fair => &[Whole],
            Weather::Changeable => &[
                Whole,
                Whole,
                Whole,
                Cut,
                Broken,
                Stalled,
                Status(400),
                Status(500),
                Status(504),
                Reset,
                Silent,
            ],
            Weather::Outage => &[Status(500), Status(503), Refused],
            Weather::Throttling => &[Whole, Status(429)],
        };
        let (fate, latency) =
            (*fates.choose(&mut self.rng).unwrap(), millis(self.rng.random_range(0..400)));
        self.sent.push(Sent { terms, at: Instant::now(), latency, fate });

        let stream = status(200).header("content-type", "text/event-stream").body("data: {}\n\n");
        let end = format!(
            "data: {{\"usage\":{{\"prompt_tokens\":{}}}}}\n\ndata: [DONE]\n\n",
            terms.tokens / 2
        );
        let reply = match fate {
            Whole => stream.frame(millis(self.rng.random_range(0..300)), end),
            Cut => stream,
            Broken => stream.breaking(),
            Stalled => stream.frame(3_600 * PERIOD, end),
            Status(429) if self.rng.random() => status(429).header("retry-after-ms", 700),
            Status(code) => status(code).body("{}"),
            Refused => io_error(ConnectionRefused),
            Reset => io_error(ConnectionReset),
            Silent => return stream.after(3_600 * PERIOD),
        };
        reply.after(latency)
    }
}

#[derive(Clone)]
pub struct Witness {
    upstream: Upstream,
    record: Arc<Mutex<Record>>,
}

impl Witness {
    pub fn new(seed: u64, limits: Limits, attempts: u32, learns: bool) -> Self {
        let (rng, weather) = (SmallRng::seed_from_u64(!seed), Weather::Changeable);
        let record = Record {
            rng,
            limits,
            attempts,
            learns,
            weather,
            sent: Vec::new(),
            cancelled: Vec::new(),
        };
        let record = Arc::new(Mutex::new(record));
        let script = record.clone();
        Self { upstream: Upstream::new(move |_, request| script.lock().answer(request)), record }
    }

    pub fn set_limits(&self, limits: Limits) {
        self.record.lock().limits = limits;
    }

    pub fn set_weather(&self, weather: Weather) {
        self.record.lock().weather = weather;
    }

    pub fn cancelled(&self, id: usize) {
        self.record.lock().cancelled.push(id);
    }

    pub fn open(&self) -> usize {
        self.upstream.open()
    }

    pub fn sent(&self) -> usize {
        self.upstream.calls()
    }

    /// Whether the largest call fits, even if nothing has been refunded. A learner has limits of its
    /// own making, so with one nothing is sure.
    pub fn surely_has_room(&self) -> bool {
        let record = self.record.lock();
        let tokens = record.in_window().map(|sent| sent.terms.tokens).sum::<u64>() + MOST_TOKENS;
        !record.learns
            && self.open() < record.limits.slots
            && (record.in_window().count() as u64) < record.limits.requests
            && tokens <= record.limits.tokens
    }
}

impl Service<Request<String>> for Witness {
    type Response = <Upstream as Service<Request<String>>>::Response;
    type Error = std::io::Error;
    type Future = <Upstream as Service<Request<String>>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<String>) -> Self::Future {
        assert!(self.open() < self.record.lock().limits.slots, "too many calls in flight");
        self.upstream.call(request)
    }
}
