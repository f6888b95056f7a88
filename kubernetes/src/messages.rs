//! The messages of the kubelet's two services, with the fields that we use. Only the tags and types
//! are on the wire.

use prost::Message;
use std::collections::BTreeMap;

#[derive(Clone, Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub is_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

/// The request both to prepare and to unprepare.
#[derive(Message)]
pub struct Batch {
    #[prost(message, repeated, tag = "1")]
    pub claims: Vec<Claim>,
}

#[derive(Message)]
pub struct Claim {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(Message)]
pub struct PreparedBatch {
    #[prost(btree_map = "string, message", tag = "1")]
    pub by_uid: BTreeMap<String, Prepared>,
}

#[derive(PartialEq, Message)]
pub struct Prepared {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(PartialEq, Message)]
pub struct Device {
    #[prost(string, repeated, tag = "1")]
    pub request_names: Vec<String>,
    #[prost(string, tag = "2")]
    pub pool_name: String,
    #[prost(string, tag = "3")]
    pub device_name: String,
    #[prost(string, repeated, tag = "4")]
    pub cdi_device_ids: Vec<String>,
}

#[derive(Message)]
pub struct UnpreparedBatch {
    #[prost(btree_map = "string, message", tag = "1")]
    pub by_uid: BTreeMap<String, Unprepared>,
}

#[derive(PartialEq, Message)]
pub struct Unprepared {
    #[prost(string, tag = "1")]
    pub error: String,
}

/// `protoc --encode` 3.21.12 made these bytes, from pkg/apis/pluginregistration/v1/api.proto and
/// pkg/apis/dra/v1/api.proto of k8s.io/kubelet v0.35.0 (Kubernetes 1.35).
#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_is<M: Message + Default + std::fmt::Debug>(message: M, bytes: &[u8]) {
        assert_eq!(message.encode_to_vec(), bytes);
        assert_eq!(format!("{:?}", M::decode(bytes).unwrap()), format!("{message:?}"));
    }

    #[test]
    fn registration_matches_the_kubelets_api() {
        let [kind, name, endpoint] = ["type", "name", "path"].map(String::from);
        assert_is(
            PluginInfo { kind, name, endpoint, supported_versions: vec!["x".into(), "y".into()] },
            b"\x0a\x04type\x12\x04name\x1a\x04path\x22\x01x\x22\x01y",
        );
        assert_is(
            RegistrationStatus { is_registered: true, error: "why".into() },
            b"\x08\x01\x12\x03why",
        );
    }

    #[test]
    fn preparing_and_unpreparing_match_the_kubelets_api() {
        let claim = Claim { namespace: "ns".into(), uid: "uid".into(), name: "name".into() };
        assert_is(Batch { claims: vec![claim] }, b"\x0a\x0f\x0a\x02ns\x12\x03uid\x1a\x04name");
        let device = Device {
            request_names: vec!["q".into(), "r".into()],
            pool_name: "pool".into(),
            device_name: "gpu".into(),
            cdi_device_ids: vec!["x".into(), "y".into()],
        };
        let prepared = Prepared { devices: vec![device], error: "why".into() };
        assert_is(PreparedBatch { by_uid: [("uid".into(), prepared)].into() }, b"\x0a\x25\x0a\x03uid\x12\x1e\x0a\x17\x0a\x01q\x0a\x01r\x12\x04pool\x1a\x03gpu\x22\x01x\x22\x01y\x12\x03why");
        let unprepared = Unprepared { error: "why".into() };
        assert_is(
            UnpreparedBatch { by_uid: [("uid".into(), unprepared)].into() },
            b"\x0a\x0c\x0a\x03uid\x12\x05\x0a\x03why",
        );
    }
}
