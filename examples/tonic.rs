//! A gRPC client that retries, breaks its circuit and keeps to ten calls a second.

use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_leeway::{BoxError, Leeway, Quota};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let url = format!("http://{}", incoming.local_addr()?);
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(Server::builder().add_service(health).serve_with_incoming(incoming));

    let channel = Endpoint::try_from(url)?.connect_lazy();
    let leeway = Leeway::http().quota(Quota::per_second(10).burst(1)).build()?;
    let mut client = HealthClient::new(tower_leeway::tonic::wrap(channel, leeway));

    for _ in 0..10 {
        println!("{:?}", client.check(HealthCheckRequest::default()).await?.get_ref().status());
    }
    Ok(())
}
