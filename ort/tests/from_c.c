// Runs `y = Relu(x + x)` on the plugin through ONNX Runtime's C API. Usage: from_c PLUGIN MODEL

#include <stdio.h>

#include "onnxruntime_c_api.h"

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *env;
    OrtSessionOptions *options;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "from_c", &env));
    check(ort->CreateSessionOptions(&options));

    const OrtEpDevice *const *devices;
    size_t count;
    const char *keys[] = {"report"}, *values[] = {"1"};
    check(ort->RegisterExecutionProviderLibrary(env, "tensmith", argv[1]));
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++)
        if (strcmp(ort->EpDevice_EpName(devices[i]), "TensmithExecutionProvider") == 0)
            check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, keys, values, 1));

    // With this, the session fails unless the plugin takes every node.
    check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
    OrtSession *session;
    check(ort->CreateSession(env, argv[2], options, &session));

    float x[] = {-1, 2, 3}, *y;
    int64_t length = 3;
    const char *input_name = "x", *output_name = "y";
    OrtMemoryInfo *memory;
    OrtValue *input, *output = NULL;
    check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, &length, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                              &input));
    check(ort->Run(session, NULL, &input_name, (const OrtValue *const *)&input, 1, &output_name, 1, &output));
    check(ort->GetTensorMutableData(output, (void **)&y));
    printf("%g %g %g\n", y[0], y[1], y[2]);

    ort->ReleaseValue(output);
    ort->ReleaseValue(input);
    ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    check(ort->UnregisterExecutionProviderLibrary(env, "tensmith"));
    ort->ReleaseEnv(env);
    return 0;
}
