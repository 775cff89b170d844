use std::ffi::CStr;

macro_rules! statuses {
    ($($status:ident = $code:literal, $cuda:literal, $hip:literal;)*) => {
        /// The failures that the doubles report. CUDA and HIP number them alike.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "the vendors document them")]
        pub enum Status {
            $($status = $code,)*
        }

        impl Status {
            /// CUDA's and HIP's names of a code.
            pub fn names(code: i32) -> Option<[&'static CStr; 2]> {
                match code {
                    0 => Some([c"CUDA_SUCCESS", c"hipSuccess"]),
                    $($code => Some([$cuda, $hip]),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"hipErrorInvalidValue";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"hipErrorOutOfMemory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"hipErrorNotInitialized";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"hipErrorNoDevice";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"hipErrorInvalidDevice";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"hipErrorInvalidImage";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"hipErrorInvalidContext";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"hipErrorNoBinaryForGpu";
    PeerUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", c"hipErrorPeerAccessUnsupported";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"hipErrorInvalidKernelFile";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"hipErrorInvalidHandle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"hipErrorIllegalState";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"hipErrorNotFound";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"hipErrorNotReady";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"hipErrorIllegalAddress";
    OutOfResources = 701, c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", c"hipErrorLaunchOutOfResources";
    PeerEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", c"hipErrorPeerAccessAlreadyEnabled";
    ContextDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"hipErrorContextIsDestroyed";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"hipErrorLaunchFailure";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"hipErrorNotSupported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"hipErrorStreamCaptureUnsupported";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"hipErrorStreamCaptureInvalidated";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"hipErrorStreamCaptureImplicit";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"hipErrorCapturedEvent";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"hipErrorStreamCaptureWrongThread";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"hipErrorUnknown";
}

/// Why a call failed.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub(crate) status: Status,
    pub(crate) reason: String,
}

/// The result of a call.
pub type Result<T = ()> = std::result::Result<T, Refusal>;

impl Status {
    /// A refusal with this status.
    pub fn because(self, reason: impl Into<String>) -> Refusal {
        Refusal { status: self, reason: reason.into() }
    }

    /// Refuses with this status unless the condition holds.
    pub fn unless(self, holds: bool, reason: &str) -> Result {
        if holds { Ok(()) } else { Err(self.because(reason)) }
    }

    /// Whether the caller has broken a rule. A correct one can meet the others too.
    pub(crate) fn is_misuse(self) -> bool {
        !matches!(self, Self::OutOfMemory | Self::NoDevice | Self::NotReady | Self::PeerEnabled)
    }
}
