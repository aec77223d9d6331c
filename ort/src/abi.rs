//! The part of ONNX Runtime's C API that the plugin uses, as of version 24.
//!
//! Invariant: everything has its name in C, and `ort/tests/ort_layouts.rs` checks each constant, position and
//! signature against the real headers.

#![allow(missing_docs, non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_void};

/// The oldest version that tells a tensor of unknown rank from a scalar.
pub const API_VERSION: u32 = 24;

/// A field of a struct of C's: its name, its offset in bytes, and its type as Rust writes it.
pub type Field = (&'static str, usize, &'static str);

macro_rules! opaque {
    ($($name:ident)*) => { $(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )* };
}

opaque! {
    OrtAllocator OrtDataTransferImpl OrtEpDevice OrtEpGraphSupportInfo OrtExternalInitializerInfo OrtGraph
    OrtHardwareDevice OrtKernelContext OrtKeyValuePairs OrtLogger OrtMemoryInfo OrtNode OrtNodeComputeContext
    OrtOpAttr OrtRunOptions OrtSessionOptions OrtStatus OrtTensorTypeAndShapeInfo OrtTypeInfo OrtValue
    OrtValueInfo
}

/// Null for success.
pub type OrtStatusPtr = *mut OrtStatus;

macro_rules! enums {
    ($($ty:ident { $($name:ident = $value:literal),* })*) => {
        $(
            pub type $ty = c_int;
            $(#[allow(non_upper_case_globals)] pub const $name: $ty = $value;)*
        )*
        pub const CONSTANTS: &[(&str, c_int)] = &[$($((stringify!($name), $value),)*)*];
    };
}

enums! {
    OrtErrorCode { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_EP_FAIL = 11 }
    OrtLoggingLevel { ORT_LOGGING_LEVEL_INFO = 1, ORT_LOGGING_LEVEL_WARNING = 2 }
    OrtHardwareDeviceType { OrtHardwareDeviceType_CPU = 0 }
    ONNXType { ONNX_TYPE_TENSOR = 1 }
    ONNXTensorElementDataType {
        ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8
    }
    OrtAllocatorType { OrtDeviceAllocator = 0 }
    OrtMemType { OrtMemTypeDefault = 0 }
    OrtOpAttrType {
        ORT_OP_ATTR_INT = 1, ORT_OP_ATTR_INTS = 2, ORT_OP_ATTR_FLOAT = 3, ORT_OP_ATTR_FLOATS = 4,
        ORT_OP_ATTR_STRING = 5, ORT_OP_ATTR_STRINGS = 6, ORT_OP_ATTR_GRAPH = 7, ORT_OP_ATTR_TENSOR = 8
    }
}

/// A table of ONNX Runtime's functions, of which only some are declared: each by its position.
macro_rules! table {
    ($table:ident: $($position:literal $name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {
        opaque!($table);

        impl $table {
            pub const FIELDS: &[Field] = &[
                $((stringify!($name), $position * size_of::<usize>(), stringify!(fn($($ty),*) -> $result))),*
            ];
            $(
                pub unsafe fn $name(self: &'static $table, $($argument: $ty),*) -> $result {
                    type Function = unsafe extern "C" fn($($ty),*) -> $result;
                    let address = std::ptr::from_ref(self).addr();
                    let table = std::ptr::with_exposed_provenance::<Function>(address);
                    // SAFETY: a table of this version has the function there, and the caller keeps its rules.
                    unsafe { table.add($position).read()($($argument),*) }
                }
            )*
        }
    };
}

table! { OrtApiBase:
    0 GetApi(version: u32) -> *const OrtApi;
    1 GetVersionString() -> *const c_char;
}

table! { OrtApi:
    0 CreateStatus(code: OrtErrorCode, message: *const c_char) -> OrtStatusPtr;
    2 GetErrorMessage(status: *const OrtStatus) -> *const c_char;
    10 CreateSessionOptions(out: *mut *mut OrtSessionOptions) -> OrtStatusPtr;
    24 SetIntraOpNumThreads(options: *mut OrtSessionOptions, count: c_int) -> OrtStatusPtr;
    39 CreateRunOptions(out: *mut *mut OrtRunOptions) -> OrtStatusPtr;
    46 RunOptionsSetTerminate(options: *mut OrtRunOptions) -> OrtStatusPtr;
    47 RunOptionsUnsetTerminate(options: *mut OrtRunOptions) -> OrtStatusPtr;
    49 CreateTensorWithDataAsOrtValue(
        memory: *const OrtMemoryInfo, data: *mut c_void, size: usize, shape: *const i64, rank: usize,
        ty: ONNXTensorElementDataType, out: *mut *mut OrtValue
    ) -> OrtStatusPtr;
    51 GetTensorMutableData(value: *mut OrtValue, out: *mut *mut c_void) -> OrtStatusPtr;
    55 CastTypeInfoToTensorInfo(
        ty: *const OrtTypeInfo, out: *mut *const OrtTensorTypeAndShapeInfo
    ) -> OrtStatusPtr;
    56 GetOnnxTypeFromTypeInfo(ty: *const OrtTypeInfo, out: *mut ONNXType) -> OrtStatusPtr;
    60 GetTensorElementType(
        ty: *const OrtTensorTypeAndShapeInfo, out: *mut ONNXTensorElementDataType
    ) -> OrtStatusPtr;
    61 GetDimensionsCount(ty: *const OrtTensorTypeAndShapeInfo, out: *mut usize) -> OrtStatusPtr;
    62 GetDimensions(ty: *const OrtTensorTypeAndShapeInfo, out: *mut i64, count: usize) -> OrtStatusPtr;
    63 GetSymbolicDimensions(
        ty: *const OrtTensorTypeAndShapeInfo, out: *mut *const c_char, count: usize
    ) -> OrtStatusPtr;
    69 CreateCpuMemoryInfo(
        allocator: OrtAllocatorType, ty: OrtMemType, out: *mut *mut OrtMemoryInfo
    ) -> OrtStatusPtr;
    90 KernelContext_GetInput(
        context: *const OrtKernelContext, index: usize, out: *mut *const OrtValue
    ) -> OrtStatusPtr;
    91 KernelContext_GetOutput(
        context: *mut OrtKernelContext, index: usize, shape: *const i64, rank: usize, out: *mut *mut OrtValue
    ) -> OrtStatusPtr;
    93 ReleaseStatus(status: *mut OrtStatus) -> ();
    94 ReleaseMemoryInfo(memory: *mut OrtMemoryInfo) -> ();
    96 ReleaseValue(value: *mut OrtValue) -> ();
    97 ReleaseRunOptions(options: *mut OrtRunOptions) -> ();
    100 ReleaseSessionOptions(options: *mut OrtSessionOptions) -> ();
    150 AddInitializer(
        options: *mut OrtSessionOptions, name: *const c_char, value: *const OrtValue
    ) -> OrtStatusPtr;
    247 Logger_LogMessage(
        logger: *const OrtLogger, level: OrtLoggingLevel, message: *const c_char, file: *const c_char,
        line: c_int, function: *const c_char
    ) -> OrtStatusPtr;
    272 ReadOpAttr(
        attribute: *const OrtOpAttr, ty: OrtOpAttrType, data: *mut c_void, size: usize, needed: *mut usize
    ) -> OrtStatusPtr;
    289 GetValueInfoName(value: *const OrtValueInfo, out: *mut *const c_char) -> OrtStatusPtr;
    290 GetValueInfoTypeInfo(value: *const OrtValueInfo, out: *mut *const OrtTypeInfo) -> OrtStatusPtr;
    298 GetKeyValuePairs(
        pairs: *const OrtKeyValuePairs, keys: *mut *const *const c_char, values: *mut *const *const c_char,
        count: *mut usize
    ) -> ();
    300 ReleaseKeyValuePairs(pairs: *mut OrtKeyValuePairs) -> ();
    307 HardwareDevice_Type(device: *const OrtHardwareDevice) -> OrtHardwareDeviceType;
    317 GetEpApi() -> *const OrtEpApi;
    318 GetTensorSizeInBytes(value: *const OrtValue, out: *mut usize) -> OrtStatusPtr;
    326 ValueInfo_GetInitializerValue(value: *const OrtValueInfo, out: *mut *const OrtValue) -> OrtStatusPtr;
    327 ValueInfo_GetExternalInitializerInfo(
        value: *const OrtValueInfo, out: *mut *mut OrtExternalInitializerInfo
    ) -> OrtStatusPtr;
    331 ValueInfo_IsConstantInitializer(value: *const OrtValueInfo, out: *mut bool) -> OrtStatusPtr;
    334 Graph_GetModelPath(graph: *const OrtGraph, out: *mut *const c_char) -> OrtStatusPtr;
    335 Graph_GetOnnxIRVersion(graph: *const OrtGraph, out: *mut i64) -> OrtStatusPtr;
    336 Graph_GetNumOperatorSets(graph: *const OrtGraph, out: *mut usize) -> OrtStatusPtr;
    337 Graph_GetOperatorSets(
        graph: *const OrtGraph, domains: *mut *const c_char, versions: *mut i64, count: usize
    ) -> OrtStatusPtr;
    338 Graph_GetNumInputs(graph: *const OrtGraph, out: *mut usize) -> OrtStatusPtr;
    339 Graph_GetInputs(graph: *const OrtGraph, out: *mut *const OrtValueInfo, count: usize) -> OrtStatusPtr;
    340 Graph_GetNumOutputs(graph: *const OrtGraph, out: *mut usize) -> OrtStatusPtr;
    341 Graph_GetOutputs(graph: *const OrtGraph, out: *mut *const OrtValueInfo, count: usize) -> OrtStatusPtr;
    342 Graph_GetNumInitializers(graph: *const OrtGraph, out: *mut usize) -> OrtStatusPtr;
    343 Graph_GetInitializers(
        graph: *const OrtGraph, out: *mut *const OrtValueInfo, count: usize
    ) -> OrtStatusPtr;
    344 Graph_GetNumNodes(graph: *const OrtGraph, out: *mut usize) -> OrtStatusPtr;
    345 Graph_GetNodes(graph: *const OrtGraph, out: *mut *const OrtNode, count: usize) -> OrtStatusPtr;
    346 Graph_GetParentNode(graph: *const OrtGraph, out: *mut *const OrtNode) -> OrtStatusPtr;
    349 Node_GetName(node: *const OrtNode, out: *mut *const c_char) -> OrtStatusPtr;
    350 Node_GetOperatorType(node: *const OrtNode, out: *mut *const c_char) -> OrtStatusPtr;
    351 Node_GetDomain(node: *const OrtNode, out: *mut *const c_char) -> OrtStatusPtr;
    353 Node_GetNumInputs(node: *const OrtNode, out: *mut usize) -> OrtStatusPtr;
    354 Node_GetInputs(node: *const OrtNode, out: *mut *const OrtValueInfo, count: usize) -> OrtStatusPtr;
    355 Node_GetNumOutputs(node: *const OrtNode, out: *mut usize) -> OrtStatusPtr;
    356 Node_GetOutputs(node: *const OrtNode, out: *mut *const OrtValueInfo, count: usize) -> OrtStatusPtr;
    357 Node_GetNumImplicitInputs(node: *const OrtNode, out: *mut usize) -> OrtStatusPtr;
    358 Node_GetImplicitInputs(
        node: *const OrtNode, out: *mut *const OrtValueInfo, count: usize
    ) -> OrtStatusPtr;
    359 Node_GetNumAttributes(node: *const OrtNode, out: *mut usize) -> OrtStatusPtr;
    360 Node_GetAttributes(node: *const OrtNode, out: *mut *const OrtOpAttr, count: usize) -> OrtStatusPtr;
    362 OpAttr_GetTensorAttributeAsOrtValue(
        attribute: *const OrtOpAttr, out: *mut *mut OrtValue
    ) -> OrtStatusPtr;
    363 OpAttr_GetType(attribute: *const OrtOpAttr, out: *mut OrtOpAttrType) -> OrtStatusPtr;
    364 OpAttr_GetName(attribute: *const OrtOpAttr, out: *mut *const c_char) -> OrtStatusPtr;
    365 Node_GetNumSubgraphs(node: *const OrtNode, out: *mut usize) -> OrtStatusPtr;
    366 Node_GetSubgraphs(
        node: *const OrtNode, out: *mut *const OrtGraph, count: usize, names: *mut *const c_char
    ) -> OrtStatusPtr;
    368 Node_GetEpName(node: *const OrtNode, out: *mut *const c_char) -> OrtStatusPtr;
    369 ReleaseExternalInitializerInfo(info: *mut OrtExternalInitializerInfo) -> ();
    370 ExternalInitializerInfo_GetFilePath(info: *const OrtExternalInitializerInfo) -> *const c_char;
    371 ExternalInitializerInfo_GetFileOffset(info: *const OrtExternalInitializerInfo) -> i64;
    378 GetTensorData(value: *const OrtValue, out: *mut *const c_void) -> OrtStatusPtr;
    379 GetSessionOptionsConfigEntries(
        options: *const OrtSessionOptions, out: *mut *mut OrtKeyValuePairs
    ) -> OrtStatusPtr;
    390 TensorTypeAndShape_HasShape(ty: *const OrtTensorTypeAndShapeInfo) -> bool;
    414 GetTensorElementTypeAndShapeDataReference(
        value: *const OrtValue, ty: *mut ONNXTensorElementDataType, shape: *mut *const i64, rank: *mut usize
    ) -> OrtStatusPtr;
}

table! { OrtEpApi:
    0 CreateEpDevice(
        factory: *mut OrtEpFactory, device: *const OrtHardwareDevice, metadata: *const OrtKeyValuePairs,
        options: *const OrtKeyValuePairs, out: *mut *mut OrtEpDevice
    ) -> OrtStatusPtr;
    2 EpGraphSupportInfo_AddNodesToFuse(
        support: *mut OrtEpGraphSupportInfo, nodes: *const *const OrtNode, count: usize,
        options: *const OrtNodeFusionOptions
    ) -> OrtStatusPtr;
}

/// Entries that the plugin leaves out. Only their size is checked.
pub type Absent<const COUNT: usize> = [Option<extern "C" fn()>; COUNT];

/// The structs that the plugin fills in.
macro_rules! structs {
    ($($name:ident { $($field:ident: $ty:ty,)* })*) => { $(
        #[repr(C)]
        pub struct $name {
            $(pub $field: $ty,)*
        }

        impl $name {
            pub const FIELDS: &[Field] =
                &[$((stringify!($field), std::mem::offset_of!($name, $field), stringify!($ty))),*];
        }
    )* };
}

structs! {
    OrtNodeFusionOptions {
        ort_version_supported: u32,
        drop_constant_initializers: bool,
    }
    OrtNodeComputeInfo {
        ort_version_supported: u32,
        CreateState: unsafe extern "C" fn(
            *mut OrtNodeComputeInfo, *mut OrtNodeComputeContext, *mut *mut c_void
        ) -> OrtStatusPtr,
        Compute: unsafe extern "C" fn(
            *mut OrtNodeComputeInfo, *mut c_void, *mut OrtKernelContext
        ) -> OrtStatusPtr,
        ReleaseState: unsafe extern "C" fn(*mut OrtNodeComputeInfo, *mut c_void) -> (),
    }
    OrtEp {
        ort_version_supported: u32,
        GetName: unsafe extern "C" fn(*const OrtEp) -> *const c_char,
        GetCapability: unsafe extern "C" fn(
            *mut OrtEp, *const OrtGraph, *mut OrtEpGraphSupportInfo
        ) -> OrtStatusPtr,
        Compile: unsafe extern "C" fn(
            *mut OrtEp, *mut *const OrtGraph, *mut *const OrtNode, usize, *mut *mut OrtNodeComputeInfo,
            *mut *mut OrtNode
        ) -> OrtStatusPtr,
        ReleaseNodeComputeInfos: unsafe extern "C" fn(*mut OrtEp, *mut *mut OrtNodeComputeInfo, usize) -> (),
        GetPreferredDataLayout: Absent<3>,
        OnRunStart: unsafe extern "C" fn(*mut OrtEp, *const OrtRunOptions) -> OrtStatusPtr,
        OnRunEnd: unsafe extern "C" fn(*mut OrtEp, *const OrtRunOptions, bool) -> OrtStatusPtr,
        CreateAllocator: Absent<5>,
    }
    OrtEpFactory {
        ort_version_supported: u32,
        GetName: unsafe extern "C" fn(*const OrtEpFactory) -> *const c_char,
        GetVendor: unsafe extern "C" fn(*const OrtEpFactory) -> *const c_char,
        GetSupportedDevices: unsafe extern "C" fn(
            *mut OrtEpFactory, *const *const OrtHardwareDevice, usize, *mut *mut OrtEpDevice, usize,
            *mut usize
        ) -> OrtStatusPtr,
        CreateEp: unsafe extern "C" fn(
            *mut OrtEpFactory, *const *const OrtHardwareDevice, *const *const OrtKeyValuePairs, usize,
            *const OrtSessionOptions, *const OrtLogger, *mut *mut OrtEp
        ) -> OrtStatusPtr,
        ReleaseEp: unsafe extern "C" fn(*mut OrtEpFactory, *mut OrtEp) -> (),
        GetVendorId: unsafe extern "C" fn(*const OrtEpFactory) -> u32,
        GetVersion: unsafe extern "C" fn(*const OrtEpFactory) -> *const c_char,
        ValidateCompiledModelCompatibilityInfo: Absent<1>,
        CreateAllocator: unsafe extern "C" fn(
            *mut OrtEpFactory, *const OrtMemoryInfo, *const OrtKeyValuePairs, *mut *mut OrtAllocator
        ) -> OrtStatusPtr,
        ReleaseAllocator: unsafe extern "C" fn(*mut OrtEpFactory, *mut OrtAllocator) -> (),
        CreateDataTransfer: unsafe extern "C" fn(
            *mut OrtEpFactory, *mut *mut OrtDataTransferImpl
        ) -> OrtStatusPtr,
        IsStreamAware: unsafe extern "C" fn(*const OrtEpFactory) -> bool,
        CreateSyncStreamForDevice: Absent<5>,
    }
}
