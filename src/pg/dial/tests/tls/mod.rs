//! TLS on real servers. Each outcome is also required of libpq, through `psql`.

mod failures;

use std::process::Command;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};
use tempfile::TempDir;
use x509_cert::der::{Decode, Encode};

use super::*;

type Authority = CertifiedIssuer<'static, KeyPair>;
/// Whether the session is encrypted, or a part of the error.
type Outcome = Result<bool, &'static str>;

const TLS: Outcome = Ok(true);
const PLAIN: Outcome = Ok(false);
const ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

fn named(common: &str, alternatives: &[&str]) -> CertificateParams {
    let alternatives: Vec<_> = alternatives.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(alternatives).unwrap();
    params.distinguished_name.push(DnType::CommonName, common);
    params.serial_number = Some(7.into());
    params
}

fn authority(mut params: CertificateParams) -> Authority {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.serial_number = Some(1.into());
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key, in PEM.
fn issue(mut params: CertificateParams, by: &Authority) -> (String, String) {
    params.is_ca = IsCa::ExplicitNoCa;
    let key = KeyPair::generate().unwrap();
    (params.signed_by(&key, by).unwrap().pem(), key.serialize_pem())
}

fn serving((certificate, key): (String, String)) -> TempPostgresBuilder {
    trusting().setting("ssl", "on").file("server.crt", certificate).file("server.key", key)
}

/// A home folder with the authority `good.crt` and an unrelated `bad.crt`.
struct Home {
    dir: TempDir,
    authority: Authority,
}

impl Home {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        write(dir.path(), "bad.crt", &authority(named("bad", &[])).pem());
        let authority = authority(named("good", &[]));
        write(dir.path(), "good.crt", &authority.pem());
        Self { dir, authority }
    }

    fn server(&self) -> TempPostgresBuilder {
        serving(issue(named("common.test", &["db.test", "*.wild.test"]), &self.authority))
    }

    fn write(&self, name: &str, contents: &str) {
        write(self.dir.path(), name, contents);
    }

    /// `hostaddr` keeps every name on the loopback address. `~` stands for this folder.
    fn string(&self, server: &TempPostgres, extra: &str) -> String {
        let extra = extra.replace('~', self.dir.path().to_str().unwrap());
        local(&[server.port()], &format!("host=db.test hostaddr=127.0.0.1 {extra}"))
    }

    fn connector(&self, server: &TempPostgres, extra: &str) -> Result<Connector, String> {
        let vars = env(&[("HOME", self.dir.path().to_str().unwrap())]);
        Connector::with_env(&self.string(server, extra), &vars).map_err(|error| error.to_string())
    }

    async fn outcome(&self, server: &TempPostgres, extra: &str) -> Result<bool, String> {
        Ok(ask(&self.connector(server, extra)?, ENCRYPTED).await? == "t")
    }

    async fn check(&self, server: &TempPostgres, cases: &[(&str, Outcome)]) {
        for &(extra, expected) in cases {
            match (self.outcome(server, extra).await, expected) {
                (Err(error), Err(part)) => assert_says(&error, part),
                (got, _) => assert_eq!(got, expected.map_err(String::from), "{extra}"),
            }
            let psql = Command::new(server.bin_dir().join("psql"))
                .env_clear()
                .env("HOME", self.dir.path())
                // Its default, which libpq 14 looks for in the user's own home whatever HOME says.
                .env("PGSSLROOTCERT", self.dir.path().join(".postgresql/root.crt"))
                .args(["-XAtw", "-c", ENCRYPTED, &self.string(server, extra)])
                .output()
                .unwrap();
            let libpq = psql.status.success().then(|| psql.stdout.starts_with(b"t"));
            assert_eq!(libpq, expected.ok(), "libpq differs on {extra}: {psql:?}");
        }
    }
}

#[tokio::test]
async fn nothing_falls_back_to_plain_text_from_require_up() {
    let (home, server) = (Home::new(), trusting().start().unwrap());
    let refused = Err("server does not support TLS");
    let cases = [
        ("sslmode=disable", PLAIN),
        ("sslmode=allow", PLAIN),
        ("sslmode=prefer", PLAIN),
        ("sslmode=require", refused),
        ("sslmode=verify-ca sslrootcert=~/good.crt", refused),
        ("sslmode=verify-full sslrootcert=~/good.crt", refused),
    ];
    home.check(&server, &cases).await;
    let error = home.outcome(&server, "sslmode=no-verify").await.unwrap_err();
    assert_says(&error, "does not support TLS");
}

#[tokio::test]
async fn each_sslmode_checks_what_libpq_checks() {
    let home = Home::new();
    let server = home.server().start().unwrap();
    let (stranger, misnamed) = (Err("UnknownIssuer"), Err("not valid for name"));
    let cases = [
        ("", TLS),
        ("sslmode=disable", PLAIN),
        ("sslmode=allow", PLAIN),
        ("sslmode=require", TLS),
        ("sslmode=require ssl_max_protocol_version=TLSv1.2", TLS),
        ("sslmode=require sslrootcert=~/good.crt host=other.test", TLS),
        ("sslmode=require sslrootcert=~/bad.crt", stranger),
        ("sslmode=verify-ca", Err("needs the authority")),
        ("sslmode=verify-ca sslrootcert=~/good.crt host=other.test", TLS),
        ("sslmode=verify-ca sslrootcert=~/bad.crt host=other.test", stranger),
        ("sslmode=verify-full", Err("certificate")),
        ("sslmode=verify-full sslrootcert=system", Err("certificate")),
        ("sslmode=verify-full sslrootcert=~/absent.crt", Err("absent.crt")),
        ("sslmode=verify-full sslrootcert=~/bad.crt", stranger),
        ("sslmode=verify-full sslrootcert=~/good.crt", TLS),
        ("sslmode=verify-full sslrootcert=~/good.crt host=a.wild.test", TLS),
        ("sslmode=verify-full sslrootcert=~/good.crt host=a.b.wild.test", misnamed),
        ("sslmode=verify-full sslrootcert=~/good.crt host=other.test", misnamed),
        ("sslmode=verify-full sslrootcert=~/good.crt host=common.test", misnamed),
        ("sslmode=verify-full sslrootcert=~/good.crt host=127.0.0.1", misnamed),
    ];
    home.check(&server, &cases).await;

    home.write(".postgresql/root.crt", &authority(named("other", &[])).pem());
    home.check(&server, &[("sslmode=require", stranger)]).await;
    assert_eq!(home.outcome(&server, "sslmode=no-verify").await, Ok(true));
    home.write(".postgresql/root.crt", &home.authority.pem());
    home.check(&server, &[("sslmode=verify-full", TLS)]).await;
}

#[tokio::test]
async fn only_allow_and_prefer_try_the_other_way() {
    let home = Home::new();
    let rules = "local all all trust\nhostssl postgres all 127.0.0.1/32 trust\n\
                 hostnossl template1 all 127.0.0.1/32 trust\n";
    let server = home.server().file("pg_hba.conf", rules).start().unwrap();
    let cases = [
        ("sslmode=allow", TLS),
        ("sslmode=disable", Err("no encryption")),
        ("sslmode=prefer dbname=template1", PLAIN),
        ("sslmode=require dbname=template1", Err("SSL encryption")),
        ("sslmode=prefer dbname=neither", Err("; without TLS: no pg_hba.conf entry")),
    ];
    home.check(&server, &cases).await;
}

#[tokio::test]
async fn a_self_signed_certificate_may_be_its_own_root_until_it_expires() {
    let home = Home::new();
    for (year, expected) in [(4000, TLS), (2001, Err("xpired"))] {
        let mut params = named("db.test", &[]);
        params.not_after = date_time_ymd(year, 1, 1);
        let own = authority(params);
        home.write("own.crt", &own.pem());
        home.write("twin.crt", &authority(named("db.test", &[])).pem());
        let server = serving((own.pem(), own.key().serialize_pem())).start().unwrap();
        let refused = Err("invalid peer certificate");
        let cases = [
            ("sslmode=verify-full sslrootcert=~/own.crt", expected),
            ("sslmode=verify-full sslrootcert=~/own.crt host=other.test", refused),
            ("sslmode=verify-full sslrootcert=~/twin.crt", refused),
        ];
        home.check(&server, &cases).await;
    }
}

fn version_1(home: &Home) -> (String, String) {
    let (certificate, key) = issue(named("db.test", &[]), &home.authority);
    let der = pem::parse(certificate).unwrap().into_contents();
    let mut old = x509_cert::Certificate::from_der(&der).unwrap();
    old.tbs_certificate.version = x509_cert::Version::V1;
    old.tbs_certificate.extensions = None;
    (pem::encode(&pem::Pem::new("CERTIFICATE", old.to_der().unwrap())), key)
}

#[tokio::test]
async fn require_takes_a_version_1_certificate() {
    let home = Home::new();
    let server = serving(version_1(&home)).start().unwrap();
    let cases =
        [("sslmode=require", TLS), ("sslmode=require ssl_max_protocol_version=TLSv1.2", TLS)];
    home.check(&server, &cases).await;
}

#[tokio::test]
async fn a_revoked_certificate_fails() {
    let home = Home::new();
    let server = home.server().start().unwrap();
    for (serial, expected) in [(8, TLS), (7, Err("Revoked"))] {
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(4000, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![RevokedCertParams {
                serial_number: serial.into(),
                revocation_time: date_time_ymd(2020, 1, 1),
                reason_code: None,
                invalidity_date: None,
            }],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        home.write("list.crl", &list.signed_by(&home.authority).unwrap().pem().unwrap());
        let extra = "sslmode=verify-ca sslrootcert=~/good.crt sslcrl=~/list.crl";
        home.check(&server, &[(extra, expected)]).await;
    }
}

#[tokio::test]
async fn a_client_certificate_logs_in_and_is_reread_when_renewed() {
    let home = Home::new();
    let server = home
        .server()
        .setting("ssl_ca_file", "clients.crt")
        .file("clients.crt", home.authority.pem())
        .file("pg_hba.conf", "local all all trust\nhostssl all all 127.0.0.1/32 cert\n");
    let server = server.start().unwrap();
    let enrol = |file: &str, user| {
        let (certificate, key) = issue(named(user, &[]), &home.authority);
        home.write(&format!("{file}.crt"), &certificate);
        home.write(&format!("{file}.key"), &key);
    };
    enrol("me", "postgres");
    enrol("you", "other");
    let cases = [
        ("sslmode=require", Err("requires a valid client certificate")),
        ("sslmode=require sslcert=~/me.crt sslkey=~/me.key", TLS),
        ("sslmode=require sslcert=~/me.crt sslkey=~/you.key", Err("does not match")),
        ("sslmode=require sslcert=~/me.crt sslkey=~/me.crt", Err("no private key")),
        ("sslmode=require sslcert=~/me.crt", Err("no key file")),
    ];
    home.check(&server, &cases).await;

    enrol(".postgresql/postgresql", "other");
    let connector = home.connector(&server, "sslmode=require").unwrap();
    assert_says(&open(&connector).await.unwrap_err(), "certificate authentication failed");
    enrol(".postgresql/postgresql", "postgres");
    open(&connector).await.unwrap();
    home.write(".postgresql/postgresql.key", "half written");
    open(&connector).await.unwrap();
}

#[tokio::test]
async fn required_channel_binding_needs_scram_over_tls() {
    let home = Home::new();
    let rules = format!("host all app 127.0.0.1/32 scram-sha-256\n{TRUST}");
    let server = home.server().file("pg_hba.conf", rules).start().unwrap();
    let admin = open(&home.connector(&server, "").unwrap()).await.unwrap();
    admin.batch_execute("CREATE USER app PASSWORD 'p'").await.unwrap();
    let unbound = Err("channel binding");
    let cases = [
        ("channel_binding=require user=app dbname=postgres password=p", TLS),
        ("channel_binding=require user=app password=p sslmode=disable", unbound),
        ("channel_binding=require", unbound),
    ];
    home.check(&server, &cases).await;
}

#[tokio::test]
async fn direct_negotiation_works_from_postgres_17() {
    let home = Home::new();
    let server = home.server().start().unwrap();
    let version = ask(&home.connector(&server, "").unwrap(), "SHOW server_version_num").await;
    let supported = version.unwrap().parse::<u32>().unwrap() >= 170_000;
    let outcome = home.outcome(&server, "sslmode=require sslnegotiation=direct").await;
    assert_eq!(outcome.ok(), supported.then_some(true));
}

#[tokio::test]
async fn odd_values_that_libpq_takes_are_taken() {
    let home = Home::new();
    let server = home.server().start().unwrap();
    let hook = "options='-c app.hook=https://example.com'";
    let cases = [
        hook,
        "options='-c app.queue=amqp://me:pw@mq -capp.smtp_password=x --app.pwd=y'",
        "application_name=https://example.com/app",
        "keepalives=2",
        "sslsni=''",
        "sslsni=2",
        "replication=''",
        "replication=f",
        "requiressl=''",
        "ssl_min_protocol_version='' ssl_max_protocol_version=''",
    ];
    home.check(&server, &cases.map(|extra| (extra, TLS))).await;
    let shown = ask(&home.connector(&server, hook).unwrap(), "SHOW app.hook").await;
    assert_eq!(shown.unwrap(), "https://example.com");
}
