//! Compiles and runs the manual's snippets.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => { $(#[doc = include_str!($path)] mod $name {})* };
}

pages! {
    readme: "../../README.md",
    channels: "../../docs/channels.md",
    fleets: "../../docs/fleets.md",
    jobs: "../../docs/jobs.md",
    gateway: "../../docs/gateway.md",
    layers: "../../docs/layers.md",
    providers: "../../docs/providers.md",
    testing: "../../docs/testing.md",
}
